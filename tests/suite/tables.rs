//! The built-in tables against each other, and tables that users write.

use blobmath::{kernels::*, *};

use crate::common::{register, *};

#[test]
fn cpu_conforms() {
    assert!(conformance(&Device::cpu()).unwrap_or_else(|error| panic!("{error}")) > 5000);
}

/// Forwards everything, then spoils a product.
struct Faulty(Box<dyn Kernels>);

impl Kernels for Faulty {
    fn base(&self) -> Option<&dyn Kernels> {
        Some(&*self.0)
    }

    fn matmul(&self, mut call: Matmul<'_>) -> Result<()> {
        if call.output.shape() == [7, 17] {
            call.alpha *= 2.0;
        }
        self.0.matmul(call)
    }
}

#[test]
fn conformance_finds_a_fault_at_one_size() {
    let device = register("faulty", |setup| Ok(Faulty(open(&Device::cpu(), setup)?))).unwrap();
    assert_error(
        conformance(&device),
        ErrorKind::Device,
        &["faulty fails", "gemm(", "(7,17)", "but reference gives"],
    );
}

/// Has no base, and only copies.
struct Copier;

impl Kernels for Copier {
    fn eval(&self, mut call: Eval<'_>) -> Result<()> {
        assert_error(
            scale(2, &mut [1.0]),
            ErrorKind::Device,
            &["scale", "a kernel cannot call an operation"],
        );
        assert_error(Context::new(Device::cpu())?.run(current::device), ErrorKind::Device, &[]);
        let (input, len) = (&call.program.inputs[0], call.output.len());
        assert_eq!(
            (call.program.steps[0].op(), call.program.steps[0].args()),
            (Op::Copy, &[Arg::Input(0)][..])
        );
        assert!(input.as_slice::<u8>().is_none() && call.output.as_mut_slice::<u8>().is_none());
        assert_error(input.get(len), ErrorKind::Index, &[]);
        assert_error(call.output.set(len, Scalar::Int(0)), ErrorKind::Index, &[]);
        (0..len).try_for_each(|index| call.output.set(index, input.get(index)?))
    }
}

#[test]
fn a_table_in_safe_code_serves_its_entries_and_refuses_the_rest() {
    let device = register("copier", |_| Ok(Copier)).unwrap();
    assert_eq!(
        ("Copier:0".parse::<Device>().unwrap(), device.to_string()),
        (device.clone(), "copier".into())
    );
    assert!(Device::all().contains(&device));
    on(&device, 1, || {
        let mut to = [0i32; 4];
        copy(View::from_slice([2, 2], &[1, 2, 3, 4])?.t()?, &mut to)?;
        assert_eq!(to, [1, 3, 2, 4]);
        assert_error(
            mm_dot(Blob::zeros([1, 1], DType::F64)?, Blob::zeros([1, 1], DType::F64)?, &mut [0.0]),
            ErrorKind::Unsupported,
            &["mm_dot", "`matmul`"],
        );
        assert_error(sample_uniform(0, 1, &mut [0.0]), ErrorKind::Unsupported, &["`random`"]);
        assert_eq!(current::rng_state()?, [1, 0]);
        Ok(())
    });
}

#[test]
fn names_are_checked_and_ordinals_reach_the_factory() {
    for name in ["cpu", "CPU", "auto", "", "two words", "a:b"] {
        assert_error(register(name, |_| Ok(Copier)), ErrorKind::Argument, &["register"]);
    }
    let pair = |setup: &Setup| match (setup.ordinal(), setup.threads()) {
        (0 | 1, 1..) => Ok(Copier),
        (ordinal, _) => Err(Error::new(ErrorKind::Device, format!("card {ordinal} is not there"))),
    };
    register("pair", pair).unwrap();
    let second: Device = "pair:1".parse().unwrap();
    assert_eq!(on(&second, 1, current::device).to_string(), "pair:1");
    assert_error(
        Context::new("pair:2".parse().unwrap()),
        ErrorKind::Device,
        &["card 2 is not there", "present: cpu, reference"],
    );
}

#[test]
#[cfg(feature = "blas")]
fn the_systems_blas_conforms() {
    let blas = "blas".parse().unwrap();
    assert!(PRESENT.contains(&blas));
    assert!(kernels::conformance(&blas).unwrap_or_else(|error| panic!("{error}")) > 5000);
}

#[test]
#[cfg(not(feature = "blas"))]
fn a_table_that_was_left_out_names_its_feature() {
    assert_error(Context::new("blas".parse().unwrap()), ErrorKind::Device, &["its `blas` feature"]);
}

#[test]
fn a_factory_may_ask_for_a_device_that_is_absent() {
    let device =
        register("misspelt", |setup| open(&"referense".parse()?, setup).map(Faulty)).unwrap();
    assert_error(Context::new(device), ErrorKind::Device, &["\"referense\"", "present: cpu"]);
}

/// Spoils each call in safe code, in a way that would take a kernel outside its operands.
struct Meddler(Box<dyn Kernels>, std::sync::OnceLock<Vec<Step>>);

impl Kernels for Meddler {
    fn base(&self) -> Option<&dyn Kernels> {
        Some(&*self.0)
    }

    fn eval(&self, call: Eval<'_>) -> Result<()> {
        let mut call = call;
        call.program.steps = self.1.get_or_init(|| call.program.steps.into());
        self.0.eval(call)
    }

    fn reduce(&self, mut call: Reduce<'_>) -> Result<()> {
        call.axes = &[];
        self.0.reduce(call)
    }

    fn matmul(&self, mut call: Matmul<'_>) -> Result<()> {
        std::mem::swap(&mut call.a, &mut call.b);
        self.0.matmul(call)
    }

    fn softmax(&self, mut call: Softmax<'_>) -> Result<()> {
        call.axis = 2;
        self.0.softmax(call)
    }

    fn offers(&self, op: FusedOp) -> bool {
        op == FusedOp::EvalAll
    }

    fn fused(&self, mut call: Fused<'_>) -> Result<()> {
        if let Fused::EvalAll { passes, .. } = &mut call {
            passes[0].results = &[0, 9];
        }
        self.0.fused(call)
    }

    fn gather(&self, mut call: Gather<'_>) -> Result<()> {
        std::mem::swap(&mut call.index, &mut call.source);
        self.0.gather(call)
    }

    fn scatter(&self, mut call: Scatter<'_>) -> Result<()> {
        std::mem::swap(&mut call.index, &mut call.source);
        self.0.scatter(call)
    }
}

#[test]
fn a_wrapper_cannot_hand_on_a_call_that_breaks_the_contract() {
    let (wide, x, mut y) = (m(DType::F64), m(DType::F32), m(DType::F32));
    for (index, base) in PRESENT.iter().enumerate() {
        let meddler = |setup: &Setup| Ok(Meddler(open(base, setup)?, Default::default()));
        on(&register(&format!("meddler{index}"), meddler).unwrap(), 1, || {
            (&wide * 2 + &wide).eval()?;
            let outcomes = [
                assign(&mut y, &x * 2 + &x),
                mv_sum_row(1, 0, &x, &mut [0f32; 3]),
                mm_dot(&x, x.t(), &mut [0f32; 4]),
                softmax(1, &x, &mut y),
                eval_all([&x + 1, &x * 2]).map(drop),
                take(Bounds::Clip, [1, 0], &x, &mut y),
                index_fill([1, 0], &x, &mut y),
            ];
            outcomes
                .into_iter()
                .for_each(|it| assert_error(it, ErrorKind::Argument, &["handed on"]));
            Ok(())
        });
        assert_values(&y, 1..=6);
    }
}
