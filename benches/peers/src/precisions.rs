//! Benchmarks of bf16 and int8: matrix products, inference and training. The models are also compared with our own
//! `f32`.

use anyhow::Result;
use blobmath::{DType::*, current::with_precision, nn::Parameters, optim::Optimizer, *};
use blobmath_examples::gpt::model::Gpt;
use blobmath_models::{Bert, ResNet};

use crate::{
    limits,
    networks::{Dino, DistilGpt2, ResNet50, Whisper, embed_texts},
    noise,
    row::{Bench, Row},
};

type Forward<M> = for<'a> fn(&'a M, &'a Blob) -> Expr<'a>;

pub fn rows(bench: &Bench) -> Result<()> {
    for size in [[2048; 3], [128, 768, 3072], [128, 3072, 768]] {
        products(bench, size)?;
    }
    for precision in [Precision::Bf16, Precision::Int8] {
        minilm(bench, precision)?;
        serving(bench, ("DINOv2-small", "dinov2"), precision, Dino::new, Dino::forward)?;
        serving(
            bench,
            ("Whisper-tiny's encoder", "whisper"),
            precision,
            Whisper::new,
            Whisper::forward,
        )?;
        serving(bench, ("ResNet-50", "resnet50"), precision, ResNet50::new, ResNet50::forward)?;
    }
    step(bench, ("distilgpt2", "distilgpt2"), DistilGpt2::new, DistilGpt2::forward)?;
    let resnet = || ResNet::new(18, 1000).map_err(|error| Error::new(ErrorKind::Argument, error));
    step(bench, ("ResNet-18", "resnet18"), resnet, |model, x| model.forward(x.expr()))?;
    step(bench, ("GPT", "gpt"), || Gpt::new(65), Gpt::forward)
}

fn products(bench: &Bench, [m, n, k]: [usize; 3]) -> Result<()> {
    let name = |kind| format!("GEMM {m}x{n}x{k} in {kind}");
    if let Some(row) = bench.row(name("bf16")) {
        let (x, w) = (noise([m, k], BF16)?, noise([n, k], BF16)?);
        let wide = eval_all([x.cast(F32), w.cast(F32)])?;
        let row = row.ours(Blob::zeros([m, n], BF16)?, |y| gemm(1, 0, &x, w.t(), y));
        let row = row.python("bf16_product", &wide.each_ref())?.within(0.02);
        with_limit(row, limits::dot_products(bench.threads, BF16, m * n * k), 0.8).run()?;
    }
    if let Some(row) = bench.row(name("int8")) {
        let (x, w) = (noise([m, k], F32)?, noise([n, k], F32)?);
        let packed = Quantized::new(&w, Encoding::I8)?;
        let row = row.ours(Blob::zeros([m, n], F32)?, |y| assign(y, packed.linear(&x)));
        let row = row.python("int8_product", &[&x, &w])?.within(0.05);
        with_limit(row, limits::dot_products(bench.threads, I8, m * n * k), 0.7).run()?;
    }
    Ok(())
}

fn with_limit<'a>(row: Row<'a>, limit: Option<blobmath_benches::Timer<'a>>, share: f64) -> Row<'a> {
    match limit {
        Some(timer) => row.yardstick("limit", None, timer).target("limit", share),
        None => row.target("best", 1.0),
    }
}

fn run_serving(row: Row, case: &str, precision: Precision) -> Result<()> {
    let row = row.python(&format!("{case}_{precision}"), &[])?.by_cosine();
    match precision {
        Precision::Int8 => row.target("OpenVINO", 2.0).target("ONNX Runtime, int8", 1.5),
        _ => row.target("OpenVINO", 1.2),
    }
    .run_for(9)
}

fn minilm(bench: &Bench, precision: Precision) -> Result<()> {
    let Some(row) = bench.row(format!("MiniLM 32x128 in {precision}")) else { return Ok(()) };
    let folder = bench.model_folder("sentence-transformers/all-MiniLM-L6-v2")?;
    let load = || Bert::open(&folder.to_string_lossy());
    let (exact, mut bert) = (load()?, load()?);
    bert.prepare(precision)?;
    let ids = bench.exported("minilm")?["input"].cast(U32).eval()?;
    let texts = Vec::from_iter(ids.as_slice()?.chunks(ids.shape()[1]).map(Vec::from));
    let all = Blob::zeros([texts.len(), bert.width()], F32)?;
    let row = row
        .ours(all.clone(), |all| with_precision(precision, || embed_texts(&bert, &texts, all)))
        .ours_in_f32(all, |all| embed_texts(&exact, &texts, all));
    run_serving(row, "minilm", precision)
}

/// Loads two copies of an exported model, one for each of our contenders, and the exported arrays named in `others`.
fn loaded<M: Parameters, const N: usize>(
    bench: &Bench,
    case: &str,
    new: fn() -> blobmath::Result<M>,
    others: [&str; N],
) -> Result<([M; 2], [Blob; N])> {
    let mut arrays = bench.exported(case)?;
    let others =
        others.map(|name| arrays.remove(name).expect("the export has each requested array"));
    let mut models = [new()?, new()?];
    models.iter_mut().try_for_each(|model| model.load_from(&arrays))?;
    Ok((models, others))
}

fn serving<M: Parameters>(
    bench: &Bench,
    (name, case): (&str, &str),
    precision: Precision,
    new: fn() -> blobmath::Result<M>,
    forward: Forward<M>,
) -> Result<()> {
    let Some(row) = bench.row(format!("{name} in {precision}")) else { return Ok(()) };
    let ([mut model, mut exact], [x]) = loaded(bench, case, new, ["input"])?;
    model.prepare(precision).and(exact.prepare(Precision::F32))?;
    let y = forward(&exact, &x).eval()?;
    let row = row
        .ours(y.clone(), |y| with_precision(precision, || assign(y, forward(&model, &x))))
        .ours_in_f32(y, |y| assign(y, forward(&exact, &x)));
    run_serving(row, case, precision)
}

/// Times an AdamW step with gradient clipping. The contenders are compared by the loss of their first step.
fn step<M: Parameters>(
    bench: &Bench,
    (name, case): (&str, &str),
    new: fn() -> blobmath::Result<M>,
    forward: Forward<M>,
) -> Result<()> {
    let Some(row) = bench.row(format!("a step of {name} in bf16")) else { return Ok(()) };
    let ([model, exact], [x, labels]) = loaded(bench, case, new, ["input", "labels"])?;
    let stepper = |mut model: M, precision| {
        let (mut adamw, x, labels) = (Optimizer::adamw(&model, 1e-5)?.clip_norm(1.0)?, &x, &labels);
        anyhow::Ok(move |loss: &mut Blob| {
            with_precision(precision, || {
                adamw.step(&mut model, |model| forward(model, x).cross_entropy(-1, labels))
            })
            .map(|new| *loss = new)
        })
    };
    row.ours(Blob::zeros([], F32)?, stepper(model, Precision::Bf16)?)
        .ours_in_f32(Blob::zeros([], F32)?, stepper(exact, Precision::F32)?)
        .python(&format!("{case}_bf16_step"), &[])?
        .within(0.03)
        .target("f32", 1.5)
        .target("best", 1.7)
        .run_for(7)
}
