//! Expressions that are built once, and evaluated on many inputs.

use super::{
    Expr, Many,
    assign::run,
    graph::{Arguments, Builder, Kind},
    plan::Buffer,
};
use crate::{
    base::{Precision, Result, ensure},
    blob::{Blob, View},
    context::{Caller, with_session},
    memory::List,
    table::Spec,
};

/// A function that is traced once for inputs of fixed shapes and dtypes, and then evaluated many times, like
/// `torch.jit.trace`.
///
/// Building expressions is fast, so tracing helps only for a model with many small operations. Any value that the
/// closure computes or samples during tracing, such as a dropout mask, is the same in every evaluation. A `Traced` can
/// be shared between threads.
///
/// ```
/// # use blobmath::*;
/// let (w, x) = (Blob::full([3, 2], 2f32)?, Blob::full([4, 3], 1f32)?);
/// let layer = Traced::new([x.expr()], |[x]| Ok(vec![dot(x, &w).relu()]))?;
/// let y = layer.eval(&[&x * 10])?;
/// assert_eq!(y[0].max(..).item()?, 60.0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Traced<'a> {
    /// The id that distinguishes this function's placeholders from all others.
    id: u64,
    inputs: Vec<Spec>,
    precision: Option<Precision>,
    outputs: Vec<Expr<'a>>,
}

impl<'a> Traced<'a> {
    /// Traces `build` by calling it with a placeholder for each of the `examples`. Only their shapes and dtypes are
    /// used.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert!(Traced::new([Expr::from(&[1.0])], |[x]| Ok(vec![x.item()?.into()])).is_err());
    /// ```
    ///
    /// # Errors
    ///
    /// Any error that `build` returns, or that one of its expressions holds. A placeholder has no value, so `build`
    /// cannot evaluate it.
    #[track_caller]
    pub fn new<'x, M: Many<Item = Expr<'x>>>(
        examples: M,
        build: impl FnOnce(M::Of<Expr<'a>>) -> Result<Vec<Expr<'a>>>,
    ) -> Result<Self> {
        let inputs = examples
            .into_iter()
            .map(|it| it.shape().map(|_| it.spec()))
            .collect::<Result<Vec<_>>>()?;
        let (arguments, builder) = (Arguments::new(&[]), Builder::here());
        let placeholders = inputs
            .iter()
            .enumerate()
            .map(|(index, spec)| Expr(arguments.placeholder(builder, index, spec)));
        let outputs = build(M::collect(placeholders))?;
        outputs.iter().try_for_each(|output| output.shape().map(drop))?;
        Ok(Traced { id: arguments.id, inputs, precision: Caller::here().precision, outputs })
    }

    /// Returns whether `inputs` have the shapes and dtypes of the examples, and the
    /// [`with_precision`](crate::current::with_precision) setting is the same as during tracing.
    ///
    /// ```
    /// # use blobmath::*;
    /// let double = Traced::new([Expr::from(&[1.0])], |[x]| Ok(vec![x * 2]))?;
    /// assert!(double.accepts(&[Expr::from(&[5.0])]) && !double.accepts(&[Expr::from(&[5.0, 6.0])]));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn accepts(&self, inputs: &[Expr]) -> bool {
        self.precision == Caller::here().precision
            && inputs.iter().map(Expr::spec).eq(self.inputs.iter().cloned())
    }

    /// Evaluates the traced outputs for `inputs`, with one plan.
    ///
    /// ```
    /// # use blobmath::*;
    /// let double = Traced::new([Expr::from(&[1.0])], |[x]| Ok(vec![x * 2]))?;
    /// assert_eq!(double.eval(&[Expr::from(&[5.0])])?[0].item()?, 10.0);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Expr::eval`], and `Argument` if [`accepts`](Traced::accepts) is false for the inputs.
    pub fn eval(&self, inputs: &[Expr]) -> Result<Vec<Blob>> {
        with_session("Traced::eval", |session| {
            let computed =
                |input: &Expr| stored(input).is_none().then(|| input.eval_in(session)).transpose();
            let computed = inputs.iter().map(computed).collect::<Result<Vec<_>>>()?;
            ensure!(
                self.accepts(inputs),
                Argument,
                "the inputs are {inputs:?}, but the function was traced for {:?}: the shapes, dtypes and precision must match",
                self.inputs
            );
            let views = inputs
                .iter()
                .zip(&computed)
                .filter_map(|(input, blob)| stored(input).or(blob.as_ref().map(|it| it.view())));
            let (views, roots): (List<_>, List<_>) =
                (views.collect(), self.outputs.iter().map(|it| &it.0).collect());
            let outputs = run(session, &roots, Arguments { id: self.id, views: &views }, &mut [])?;
            Ok(outputs.into_iter().map(Buffer::into_inner).collect())
        })
    }
}

/// Returns the elements of an expression that is just a view or a blob, and so needs no evaluation.
fn stored<'e>(expr: &'e Expr) -> Option<View<'e>> {
    match &expr.0.kind {
        Kind::View(view) => Some(view.reborrow()),
        Kind::Owned(blob) => Some(blob.view()),
        _ => None,
    }
}
