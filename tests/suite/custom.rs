//! Operations that a user defines outside the crate.

use blobmath::{DType::*, *};

use crate::common::*;

/// `y[t] = decay * y[t - 1] + x[t]` along the rows of a matrix.
#[derive(Clone, Debug)]
struct Smooth {
    decay: f64,
}

impl CustomOp for Smooth {
    const NAME: &str = "smooth";

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        inputs[0].shape.dims::<2>()?;
        Ok(vec![inputs[0].clone()])
    }

    fn run(&self, inputs: &[View], outputs: &mut [ViewMut]) -> Result<()> {
        let (x, y) = (inputs[0].as_slice::<f64>()?, outputs[0].as_mut_slice::<f64>()?);
        let width = inputs[0].shape()[1];
        for at in 0..x.len() {
            y[at] += x[at] + if at % width > 0 { self.decay * y[at - 1] } else { 0.0 };
        }
        Ok(())
    }

    fn gradients<'a>(
        &self,
        _: &[Expr<'a>],
        _: &[Expr<'a>],
        dy: &[Expr<'a>],
    ) -> Result<Vec<Expr<'a>>> {
        let [backwards] = self.apply([dy[0].clone().flip(1)]);
        Ok(vec![backwards.flip(1)])
    }
}

fn smooth<'a>(x: impl Into<Expr<'a>>, decay: f64) -> Expr<'a> {
    let [y] = Smooth { decay }.apply([x.into()]);
    y
}

/// An operation on `x` and integers `n` with three outputs: the argmax of `n`, `x * n`, and `x²`.
#[derive(Clone, Debug)]
struct Three;

impl CustomOp for Three {
    const NAME: &str = "three";

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        Ok(vec![Spec { shape: [].into(), dtype: I64 }, inputs[0].clone(), inputs[0].clone()])
    }

    fn run(&self, inputs: &[View], outputs: &mut [ViewMut]) -> Result<()> {
        let (x, n) = (inputs[0].as_slice::<f64>()?, inputs[1].as_slice::<i32>()?);
        outputs[0].as_mut_slice::<i64>()?[0] = (0..n.len()).max_by_key(|&at| n[at]).unwrap() as i64;
        for at in 0..x.len() {
            outputs[1].as_mut_slice::<f64>()?[at] = x[at] * f64::from(n[at]);
            outputs[2].as_mut_slice::<f64>()?[at] = x[at] * x[at];
        }
        Ok(())
    }

    fn gradients<'a>(
        &self,
        inputs: &[Expr<'a>],
        _: &[Expr<'a>],
        dy: &[Expr<'a>],
    ) -> Result<Vec<Expr<'a>>> {
        Ok(vec![&dy[1] * inputs[1].clone().cast(F64) + &dy[2] * &inputs[0] * 2])
    }

    fn decomposition<'a>(&self, inputs: &[Expr<'a>]) -> Result<Vec<Expr<'a>>> {
        let [x, n] = [0, 1].map(|at| inputs[at].clone());
        Ok(vec![n.clone().argmax(..), &x * n.cast(F64), x.square()])
    }
}

#[test]
fn it_takes_any_strides_and_its_parameters_are_no_part_of_its_plan() {
    on(&Device::cpu(), 1, || {
        let (x, mut y) = (m(F64), filled([2, 3], F64, 7));
        for decay in [0.5, 2.0] {
            assign(&mut y.view_mut().t()?, smooth(x.t(), decay) + 1)?;
            assert_values(&y, [2.0, 3.0, 4.0, 5.0 + decay, 6.0 + 2.0 * decay, 7.0 + 3.0 * decay]);
        }
        assert_eq!(current::stats()?.plans, 1);
        update(&mut y, |y| smooth(y.ones_like(), 1.0))?;
        assert_values(&y, [1, 2, 3, 1, 2, 3]);
        assert_expr(smooth(Expr::from(2.0).broadcast([1, 3]), 1.0), [2, 4, 6]);
        assert_expr(smooth(range(0.0, 3.0, 1.0, 1).unsqueeze(0), 1.0), [0, 1, 3]);
        assert_eq!(smooth(Blob::zeros([0, 3], F64)?, 1.0).eval()?.shape(), [0, 3]);
        Ok(())
    });
}

#[test]
fn it_has_gradients_of_any_order_and_a_row_in_the_profile() -> Result<()> {
    let x = noise([2, 5], F64);
    Context::builder(Device::cpu()).profile(true).build()?.run(|| {
        check_grad([&x], |[x]| smooth(x.sin(), 0.5).square().sum(..))?;
        check_grad([&x], |[x]| smooth(&x, 0.5).tanh().sum(..).grad(&x).square().sum(..))?;
        let profile = current::stats()?.to_string();
        assert!(
            profile.lines().any(|it| it.contains("smooth") && it.contains("f64 (2,5)")),
            "{profile}"
        );
        Ok(())
    })
}

#[test]
fn several_outputs_come_from_one_call_or_from_the_decomposition() {
    let (x, n) = (blob([3], F64, [1, 2, 3]), [4, 6, 5]);
    on_every_device(|| {
        let [at, product, square] = eval_all(Three.apply([x.expr(), n.as_view().expr()]))?;
        assert_values(at, [1]);
        assert_values(product, [4, 12, 15]);
        assert_values(square, [1, 4, 9]);
        check_grad([&x], |[x]| {
            let [_, product, square] = Three.apply([x, n.as_view().expr()]);
            (product * square).sum(..)
        })?;
        let [_, _, square] = Three.apply([x.expr(), n.as_view().expr()]);
        assert_expr(square.sum(..).grad(&x), [2, 4, 6]);
        Ok(())
    });
    let all = Three.apply::<3>([x.expr(), n.as_view().expr()]);
    assert_eq!(crate::fusion::cost(|| eval_all(all).map(drop)).0, 1);
}

/// An operation that breaks the rule of the trait that its number selects. With 0, it breaks none.
#[derive(Clone, Debug)]
struct Broken(u8);

impl CustomOp for Broken {
    const NAME: &str = "broken";

    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        Ok(if self.0 == 1 { vec![] } else { inputs.to_vec() })
    }

    fn run(&self, _: &[View], outputs: &mut [ViewMut]) -> Result<()> {
        outputs[0].as_mut_slice::<f64>()?.fill(9.0);
        Err(Error::new(ErrorKind::Argument, "it gave up"))
    }

    fn decomposition<'a>(&self, inputs: &[Expr<'a>]) -> Result<Vec<Expr<'a>>> {
        Ok(match self.0 {
            2 => vec![inputs[0].clone().t()],
            3 => self.apply::<1>(inputs.to_vec()).into(),
            _ => vec![],
        })
    }
}

#[test]
fn its_faults_are_errors_that_write_nothing() {
    let (x, mut y) = (m(F64), m(F64));
    let broken = |fault| Broken(fault).apply::<1>([&x])[0].clone();
    on(&Device::cpu(), 1, || {
        assert_error(assign(&mut y, broken(0)), ErrorKind::Argument, &["broken: it gave up"]);
        assert_error(broken(1).eval(), ErrorKind::Argument, &["broken", "must have an output"]);
        assert_error(
            broken(0).sum(..).grad(&x).eval(),
            ErrorKind::Unsupported,
            &["broken", "no gradient"],
        );
        assert_error(smooth(x.flatten(0), 1.0).eval(), ErrorKind::Shape, &["smooth", file!()]);
        assert_error(smooth(m(F32), 1.0).eval(), ErrorKind::DType, &["smooth"]);
        assert_error(
            eval_all(Smooth { decay: 1.0 }.apply::<2>([&x])),
            ErrorKind::Argument,
            &["1 outputs, but 2"],
        );
        Ok(())
    });
    on(&"reference".parse().unwrap(), 1, || {
        assert_error(
            broken(2).eval(),
            ErrorKind::Shape,
            &["broken", "output 0 is (3,2), but must be (2,3)"],
        );
        if cfg!(feature = "slow") {
            assert_error(broken(3).eval(), ErrorKind::Argument, &["limit"]);
        }
        assert_expr(smooth(&x, 1.0), [1, 3, 6, 4, 9, 15]);
        Ok(())
    });
    assert_values(&y, 1..=6);
    on_gpus(|gpu| {
        on(gpu, 1, || {
            assert_error(smooth(&x, 1.0).eval(), ErrorKind::Unsupported, &["no `smooth` kernel"]);
            Ok(())
        })
    });
}
