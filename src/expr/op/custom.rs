//! User-defined operations.

use std::fmt::Debug;

use crate::{
    base::{Result, ensure, error, with_element},
    blob::{View, ViewMut},
    expr::{
        Expr, compose,
        grad::{self, Backward},
        graph::{Definition, Flow},
        methods::listed,
    },
    memory::{Few, List},
    table::{Call, Input, Output, Primitive, Spec, Traits},
};

/// A user-defined operation with a kernel for the host, like a `torch.autograd.Function`. It is planned, profiled and
/// differentiated like the library's own operations. The fields of the implementing type are its parameters.
///
/// ```
/// # use blobmath::*;
/// /// The sum of each element and the one before it.
/// #[derive(Clone, Debug)]
/// struct Pairwise;
///
/// impl CustomOp for Pairwise {
///     const NAME: &str = "pairwise";
///
///     fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
///         Ok(vec![inputs[0].clone()])
///     }
///
///     fn run(&self, inputs: &[View], outputs: &mut [ViewMut]) -> Result<()> {
///         let (x, y) = (inputs[0].as_slice::<f64>()?, outputs[0].as_mut_slice::<f64>()?);
///         (0..x.len()).for_each(|at| y[at] = x[at] + if at > 0 { x[at - 1] } else { 0.0 });
///         Ok(())
///     }
/// }
///
/// let [y] = Pairwise.apply([&[1.0, 2.0, 4.0]]);
/// assert_eq!((y * 10).to_vec::<f64>()?, [10.0, 30.0, 60.0]);
/// # Ok::<(), Error>(())
/// ```
pub trait CustomOp: Clone + Debug + Send + Sync + 'static {
    /// The name that errors and the profile show.
    const NAME: &str;

    /// Checks the inputs, and returns the shape and the dtype of each output. There must be at least one output.
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>>;

    /// Runs the operation on the host. All operands are contiguous and row-major, and the outputs start as zeros. It is
    /// not called if all outputs are empty. It cannot call the library's operations.
    fn run(&self, inputs: &[View], outputs: &mut [ViewMut]) -> Result<()>;

    /// Returns the gradient of each float input, in order, given the upstream gradient of each output. The default
    /// implementation returns an error.
    fn gradients<'a>(
        &self,
        _inputs: &[Expr<'a>],
        _outputs: &[Expr<'a>],
        _upstream: &[Expr<'a>],
    ) -> Result<Vec<Expr<'a>>> {
        Err(error!(Unsupported, "it has no gradient: implement `CustomOp::gradients`"))
    }

    /// Builds the same outputs from other operations, for GPUs and for the `reference` device. By default there is no
    /// decomposition, and the operation then gives an `Unsupported` error on a GPU.
    fn decomposition<'a>(&self, _inputs: &[Expr<'a>]) -> Result<Vec<Expr<'a>>> {
        Ok(Vec::new())
    }

    /// Applies the operation to `inputs`, and returns its `N` outputs.
    #[track_caller]
    fn apply<'a, const N: usize>(
        &self,
        inputs: impl IntoIterator<Item: Into<Expr<'a>>>,
    ) -> [Expr<'a>; N] {
        let inputs = listed(inputs);
        let call = compose(Self::NAME, [], |[]| {
            let call = Expr::call(self.clone(), inputs.into_iter().map(Expr::fixed));
            let count = call.0.applied().map_or(N, |applied| applied.outputs.len().max(1));
            ensure!(
                count == N,
                Argument,
                "the operation has {count} outputs, but {N} were requested"
            );
            Ok(call)
        });
        call.outputs()
    }
}

impl<T: CustomOp> Primitive for T {
    fn name(&self) -> &'static str {
        T::NAME
    }

    fn traits(&self) -> Traits {
        Traits { shared: 0, has_host_kernel: true, ..Traits::OWN_DTYPE }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let outputs = self.outputs(inputs)?;
        ensure!(!outputs.is_empty(), Argument, "it must have an output");
        Ok(outputs.into_iter().collect())
    }

    fn run_on_host(&self, call: Call) -> Result<()> {
        let inputs = call.inputs.iter().map(view).collect::<Result<List<_>>>()?;
        let mut outputs = call.outputs.into_iter().map(cleared).collect::<Result<List<_>>>()?;
        self.run(&inputs, &mut outputs).map_err(|error| error.during(T::NAME))
    }
}

fn view<'a>(input: &'a Input) -> Result<View<'a>> {
    with_element!(input.dtype(), T => View::from_slice(input.shape(), input.as_slice::<T>().unwrap_or_default()))
}

fn cleared(output: Output) -> Result<ViewMut> {
    let shape = output.shape().clone();
    with_element!(output.dtype(), T => {
        let elements = output.into_mut_slice::<T>().unwrap_or_default();
        elements.fill(bytemuck::Zeroable::zeroed());
        ViewMut::from_slice(shape, elements)
    })
}

impl<T: CustomOp> Definition for T {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let outputs = self.decomposition(inputs)?;
        if outputs.is_empty() {
            return Ok(Few::EMPTY);
        }
        fitted(
            "output",
            outputs,
            &self.outputs(&inputs.iter().map(Expr::spec).collect::<Few<_>>())?,
        )
    }

    fn flow(&self, _: usize) -> Flow {
        Flow::Passes
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        let inputs: Few<_> = at.all_inputs().collect();
        let outputs: Few<_> = (0..at.output_count()).map(|index| at.output(index)).collect();
        let upstream: Few<_> = (0..outputs.len()).map(|index| at.upstream(index)).collect();
        let floats =
            || (0..inputs.len()).filter(|&position| inputs[position].own_dtype().is_float());
        let specs: Few<_> = floats().map(|position| inputs[position].spec()).collect();
        let gradients = fitted("gradient", self.gradients(&inputs, &outputs, &upstream)?, &specs)?;
        floats()
            .zip(gradients.iter())
            .for_each(|(input, gradient)| at.give(input, gradient.clone()));
        Ok(())
    }
}

/// Checks the number, the shapes and the dtypes of the values that the user's code returned, and expands any `Grad`
/// nodes in them.
fn fitted<'a>(what: &str, values: Vec<Expr<'a>>, wanted: &[Spec]) -> Result<Few<Expr<'a>>> {
    let (given, count) = (values.len(), wanted.len());
    ensure!(given == count, Argument, "it gives {given} {what}s, but must give {count}");
    let fit = |(index, (value, spec)): (usize, (Expr<'a>, &Spec))| {
        value.fitted(format_args!("{what} {index}"), spec)
    };
    let values = values.into_iter().zip(wanted).enumerate().map(fit).collect::<Result<Few<_>>>()?;
    if !values.iter().any(|value| value.0.has_grad) {
        return Ok(values);
    }
    let roots: List<_> = values.iter().map(|value| &value.0).collect();
    Ok(grad::expand(&roots)?.roots.into_iter().map(Expr).collect())
}
