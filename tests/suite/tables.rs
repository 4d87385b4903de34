//! The built-in tables against each other, and tables that users write.

use blobmath::{kernels::*, *};

use crate::common::{register, *};

#[test]
fn cpu_conforms() {
    let parts = if cfg!(feature = "slow") { 1 } else { 7 };
    let cases =
        conformance_part(&Device::cpu(), 0, parts).unwrap_or_else(|error| panic!("{error}"));
    assert!(cases > 5000 / parts);
}

/// Forwards every call, but corrupts the results of matrix products.
struct Faulty(Box<dyn Kernels>);

impl Kernels for Faulty {
    fn base(&self) -> Option<&dyn Kernels> {
        Some(&*self.0)
    }

    fn run(&self, call: Call) -> Result<()> {
        multiply_badly(&*self.0, call, |shape| if shape == [7, 17] { 2.0 } else { 1.0 })
    }
}

/// Runs the call, but a product of matrices with no epilogue is off by the `factor` for its shape.
pub fn multiply_badly(base: &dyn Kernels, mut call: Call, factor: fn(&Shape) -> f64) -> Result<()> {
    let (Some(&op::Matmul { alpha, beta, .. }), [a, b], []) =
        (call.operation(), call.inputs(), call.passes())
    else {
        return base.run(call);
    };
    let factor = factor(call.output().shape());
    let (Ok([_, k]), Ok([_, n]), true) = (a.shape().dims(), b.shape().dims(), factor != 1.0) else {
        return base.run(call);
    };
    let (mut c, at) = (call.output(), |x: &Input, index| x.get(index).unwrap().to_f64());
    (0..c.len()).try_for_each(|index| {
        let sum: f64 = (0..k).map(|p| at(a, index / n * k + p) * at(b, p * n + index % n)).sum();
        let old = if beta == 0.0 { 0.0 } else { beta * at(&c, index) };
        c.set(index, Scalar::Float(factor * alpha * sum + old))
    })
}

#[test]
#[cfg_attr(not(feature = "slow"), ignore = "slow: cargo test --features slow")]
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
    fn run(&self, mut call: Call) -> Result<()> {
        let (Some(op::Eval { .. }), [Pass { program, .. }]) = (call.operation(), call.passes())
        else {
            return Err(call.unsupported());
        };
        assert_error(
            scale(2, &mut [1.0]),
            ErrorKind::Device,
            &["scale", "a kernel cannot call an operation"],
        );
        assert_error(Context::new(Device::cpu())?.run(current::device), ErrorKind::Device, &[]);
        let (input, len) = (&program.inputs[0], call.output().len());
        assert_eq!(
            (program.steps[0].op(), program.steps[0].args()),
            (Op::Copy, &[Arg::Input(0)][..])
        );
        assert!(input.as_slice::<u8>().is_none() && call.output().as_mut_slice::<u8>().is_none());
        assert_error(input.get(len), ErrorKind::Index, &[]);
        assert_error(call.output().set(len, Scalar::Int(0)), ErrorKind::Index, &[]);
        (0..len).try_for_each(|index| call.output().set(index, input.get(index)?))
    }
}

#[test]
fn a_table_in_safe_code_serves_its_own_calls_and_refuses_the_rest() {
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

/// A table that claims to fuse more into one call than its base table can.
struct Greedy(Box<dyn Kernels>);

impl Kernels for Greedy {
    fn base(&self) -> Option<&dyn Kernels> {
        Some(&*self.0)
    }

    fn fusion(&self) -> Fusion {
        Fusion::ALL
    }

    fn memory(&self) -> Option<std::sync::Arc<dyn Memory>> {
        None
    }
}

#[test]
fn a_wrapper_cannot_hand_on_a_call_that_was_planned_for_another_table() {
    let (x, mut y) = (m(DType::F32), m(DType::F32));
    for (index, base) in GPUS.iter().chain([&*UNFUSED]).enumerate() {
        let greedy = |setup: &Setup| Ok(Greedy(open(base, setup)?));
        on(&register(&format!("greedy{index}"), greedy).unwrap(), 1, || {
            assert_error(assign(&mut y, x.exp().sin()), ErrorKind::Argument, &["a call of `eval`"]);
            Ok(())
        });
        assert_values(&y, 1..=6);
    }
}

#[test]
fn a_wrapper_keeps_the_kernels_of_its_base() -> Result<()> {
    let device = register("wrapper", |setup| Ok(Faulty(open(&Device::cpu(), setup)?)))?;
    let (x, w) = (noise([1, 4, 8, 32], DType::F32), noise([4, 4, 3, 3], DType::F32));
    let quantized = Quantized::new(noise([16, 32], DType::F32), Encoding::Q4_0)?;
    for value in
        [x.conv(&w, Slide::new()), x.attention(&x, &x, Attend::new()), quantized.linear(&x)]
    {
        let calls = |device: &Device| {
            on(device, 1, || value.clone().eval().and(current::stats())).kernel_calls
        };
        assert_eq!(calls(&device), calls(&Device::cpu()));
        assert!(calls(&device) <= 2 && calls(&UNFUSED) > 5);
    }
    Ok(())
}
