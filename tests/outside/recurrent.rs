//! Trains a gated recurrent model in bf16 to recall the first token of a sequence.
//! It was written from the manual alone. `.ci/package` builds it in a crate outside the repository.

use blobmath::{nn::*, optim::Optimizer, *};

// A product uses bf16 only with at least 12 rows and columns, and an inner size of at least 16.
const BATCH: usize = 16;
const WIDTH: usize = 16;
const TOKENS: usize = 12;
const STEPS: usize = 6;

/// `x / (1 + |x|)`, with its own kernel and gradient.
#[derive(Clone, Debug)]
struct Softsign;

impl CustomOp for Softsign {
    const NAME: &str = "softsign";

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        Ok(vec![inputs[0].clone()])
    }

    fn run(&self, x: &[View], y: &mut [ViewMut]) -> Result<()> {
        match x[0].dtype() {
            DType::F64 => each(&x[0], &mut y[0], |x: f64| x / (1.0 + x.abs())), // for `check_grad`
            _ => each(&x[0], &mut y[0], |x: f32| x / (1.0 + x.abs())),
        }
    }

    fn gradients<'a>(
        &self,
        _: &[Expr<'a>],
        y: &[Expr<'a>],
        dy: &[Expr<'a>],
    ) -> Result<Vec<Expr<'a>>> {
        Ok(vec![&dy[0] * (1.0 - y[0].clone().abs()).square()])
    }
}

fn each<T: Element>(x: &View, y: &mut ViewMut, f: fn(T) -> T) -> Result<()> {
    y.as_mut_slice()?.iter_mut().zip(x.as_slice()?).for_each(|(y, x)| *y = f(*x));
    Ok(())
}

/// An embedding, a gated cell and a head.
type Recall = (Embedding, Linear, Linear);

fn new_model() -> Result<Recall> {
    let embedding = Embedding::new(TOKENS, WIDTH)?;
    Ok((embedding, Linear::new(2 * WIDTH, 2 * WIDTH)?, Linear::new(WIDTH, TOKENS)?))
}

fn forward<'a>((embedding, cell, head): &'a Recall, [tokens, lengths]: &'a [Blob; 2]) -> Expr<'a> {
    let xs = embedding.forward(tokens);
    let (start, steps) = (xs.clone().index(0, 0).zeros_like(), range(0, STEPS as i64, 1, 1));
    let ([last], []) = scan([start], [xs, steps], |[h], [x, step]| {
        let [gate, new] = cell.forward(concat(1, [h.clone(), x])).split(1, [WIDTH, WIDTH]);
        let [new] = Softsign.apply([new]);
        let next = &h + gate.sigmoid() * (new - &h);
        ([step.lt(lengths).select(next, h)], []) // a finished sequence keeps its state
    });
    head.forward(last)
}

/// Random tokens, their lengths from 3 to `STEPS`, and the labels.
fn batch(size: usize) -> Result<([Blob; 2], Blob)> {
    let mut tokens = Blob::zeros([STEPS, size], DType::I64)?;
    let mut lengths = Blob::zeros([size, 1], DType::I64)?;
    sample_integers(0, TOKENS as i128, &mut tokens)?;
    sample_integers(3, STEPS as i128 + 1, &mut lengths)?;
    let labels = tokens.index(0, 0)?.to_blob()?;
    Ok(([tokens, lengths], labels))
}

fn bits(values: Expr) -> Result<Vec<u32>> {
    Ok(values.to_vec::<f32>()?.into_iter().map(f32::to_bits).collect())
}

fn main() -> Result<()> {
    Context::builder(Device::cpu()).precision(Precision::Bf16).build()?.pin()?;
    current::seed(0)?;
    check_grad([&Blob::gaussian([8], 0, 1)?], |x| {
        let [y] = Softsign.apply(x);
        y.square().sum(..)
    })?;

    let mut model = new_model()?;
    let mut adam = Optimizer::adam(&model, 0.02)?;
    for _ in 0..200 {
        let (x, labels) = batch(BATCH)?;
        adam.step(&mut model, |model| forward(model, &x).cross_entropy(1, &labels))?;
    }
    let (x, labels) = batch(256)?;
    let accuracy = forward(&model, &x).argmax(1).eq(&labels).cast(DType::F32).mean(..).item()?;
    println!("accuracy on new sequences: {accuracy:.3}");
    assert!(accuracy > 0.9, "the model has not learnt");

    let path = std::env::temp_dir().join(format!("recall-{}.safetensors", std::process::id()));
    let mut loaded = new_model()?;
    model.save(&path)?;
    loaded.load(&path)?;
    std::fs::remove_file(&path).expect("the file was just saved");
    let logits = bits(forward(&model, &x))?;
    assert_eq!(logits, bits(forward(&loaded, &x))?, "loading changed the logits");
    let exact = current::with_precision(Precision::F32, || forward(&model, &x));
    let has_bf16 = current::describe()?.contains("bf16");
    assert_eq!(logits != bits(exact)?, has_bf16, "bf16 must be used where the processor has it");
    Ok(())
}
