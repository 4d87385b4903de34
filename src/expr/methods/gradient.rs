//! The autograd methods: `grad`, `detach`, custom gradients, checkpointing and `materialize`.

use crate::{
    base::{Result, ensure},
    expr::{
        Expr, Many,
        compose::compose,
        eval_all,
        graph::{Builder, Kind, Link, Mark, Operation, Typing},
    },
    memory::{Few, List},
};

/// Automatic differentiation. At kinks and ties, the gradients match PyTorch's.
impl<'a> Expr<'a> {
    /// Returns the gradient of this loss with respect to `array`, as `torch.autograd.grad` does. The loss must have one
    /// element, and the gradient has the shape of `array`.
    ///
    /// `array` is a blob, a view, or an intermediate expression of the loss. The loss may read a blob or a view through
    /// any other views of it. Gradients that are evaluated together share one backward pass. If no gradient can reach
    /// `array`, evaluating the result is an error.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (w, b) = (Blob::from_vec([2], vec![1.0, 2.0])?, Blob::full([], 3.0)?);
    /// let loss = (w.square() * &b).sum(..);
    /// let [dw, db] = eval_all([loss.grad(&w), loss.grad(&b)])?;
    /// assert_eq!((dw.to_vec::<f64>()?, db.item()?), (vec![6.0, 12.0], 5.0));
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn grad(&self, array: impl Into<Expr<'a>>) -> Self {
        Expr(Builder::here().step("grad", [self.0.clone(), array.into().0], |it, [loss, x]| {
            let (shape, dtype) = (x.shape.clone(), x.result.dtype());
            require_loss(&loss)?;
            ensure!(
                matches!(x.result, Typing::Fixed(_)),
                Argument,
                "a bare number has no gradient: put it in a blob"
            );
            dtype.require_float("the array")?;
            it.apply(Operation::Grad, [loss, x], shape)
        }))
    }

    /// Returns the same values but stops the gradient, as `Tensor.detach` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::full([], 3.0)?;
    /// assert_eq!((&x * x.detach()).grad(&x).item()?, 3.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn detach(self) -> Self {
        if self.0.result.carries_gradients() { self.marked(Mark::Detach, None) } else { self }
    }

    /// Returns the same values with a custom gradient, like the `backward` of a `torch.autograd.Function`.
    ///
    /// `rule` receives the upstream gradient, which is the gradient of the loss with respect to `self`. It returns one
    /// gradient for each of `inputs`, in that input's shape and dtype. No gradient flows through `self` by any other
    /// route.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::full([], 2.4)?;
    /// let rounded = x.round().with_grad([&x], |dy| [dy]);
    /// assert_eq!(rounded.square().grad(&x).item()?, 4.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn with_grad<M: Many<Item: Into<Expr<'a>>>>(
        self,
        inputs: M,
        rule: impl FnOnce(Self) -> M::Of<Self>,
    ) -> Self {
        let (upstream, inputs) = (self.fixed().marked(Mark::Upstream, None), super::listed(inputs));
        let gradients: List<_> = rule(upstream.clone()).into_iter().collect();
        compose("with_grad", [upstream], |[upstream]| {
            let (given, wanted, shape) = (gradients.len(), inputs.len(), upstream.extents()?);
            ensure!(
                given == wanted,
                Argument,
                "the rule gives {given} gradients for {wanted} inputs, but must give one for each input"
            );
            if wanted == 0 {
                return Ok(Expr(upstream.0.arg(0).clone()).detach());
            }
            let mut args: List<_> =
                [upstream.0].into_iter().chain(inputs.iter().map(|it| it.0.clone())).collect();
            for (index, (input, gradient)) in inputs.iter().zip(gradients).enumerate() {
                let dtype = input.extents().map(|_| input.own_dtype())?;
                ensure!(dtype.is_float(), DType, "input {index} is {dtype}, but must be a float");
                args.push(
                    gradient
                        .fitted(
                            format_args!("the rule's gradient of input {index}"),
                            &input.spec(),
                        )?
                        .0,
                );
            }
            let mark = Operation::Mark(Mark::OwnRule(wanted as u32));
            Builder::here().apply(mark, Few::More(args), shape).map(Expr)
        })
    }

    /// Returns `part(self)` with activation checkpointing, as `torch.utils.checkpoint` does. The backward pass
    /// recomputes the intermediate values of `part` instead of keeping them. That saves their memory at the cost of a
    /// second forward pass. The gradient rules stay the same.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (x, w) = (Blob::full([1, 1], 1.0)?, Blob::full([1, 1], 3.0)?);
    /// let y = x.recompute(|x| x.matmul(&w).relu().matmul(&w));
    /// assert_eq!(y.grad(&w).item()?, 6.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn recompute(self, part: impl FnOnce(Self) -> Self) -> Self {
        let entry = self.marked(Mark::Alias, None);
        part(entry.clone()).marked(Mark::Recompute, Some(entry))
    }

    /// Evaluates `self` immediately, and returns an expression that holds the result and still passes gradients back.
    ///
    /// Call it before you read a value in the middle of a forward pass, for example for routing or logging. `item`,
    /// `nonzero` and later layers then start from the stored result, and do not run the earlier layers again. The
    /// backward pass recomputes the intermediate values that it needs, as with [`Expr::recompute`].
    ///
    /// ```
    /// # use blobmath::*;
    /// let w = Blob::full([], 3.0)?;
    /// let h = w.square().materialize()?;
    /// let loss = if h.clone().item()? > 5.0 { h * 2 } else { h };
    /// assert_eq!(loss.grad(&w).item()?, 12.0);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Expr::eval`].
    #[track_caller]
    pub fn materialize(self) -> Result<Self> {
        materialize_all([self]).map(|[value]| value)
    }

    fn is_materialized(&self) -> bool {
        matches!(
            self.0.kind,
            Kind::View(_) | Kind::Owned(_) | Kind::Apply(Operation::Mark(Mark::Materialized))
        )
    }

    #[track_caller]
    fn marked(self, mark: Mark, second: Option<Self>) -> Self {
        let (operation, shape, builder) =
            (Operation::Mark(mark), self.0.shape.clone(), Builder::here());
        Expr(match second {
            None => builder.step("grad", [self.0], |it, args| it.apply(operation, args, shape)),
            Some(second) => builder
                .step("grad", [self.0, second.0], |it, args| it.apply(operation, args, shape)),
        })
    }
}

pub(in crate::expr) fn require_loss(loss: &Link) -> Result<()> {
    let shape = &loss.shape;
    ensure!(
        shape.count()? == 1,
        Shape,
        "the loss is {shape}, but must have one element: use `sum` or `mean`"
    );
    loss.result.dtype().require_float("the loss")
}

/// Applies [`Expr::materialize`] to an array or a `Vec` of expressions in one evaluation, so that their shared
/// subexpressions are computed once.
///
/// ```
/// # use blobmath::*;
/// let w = Blob::full([], 3.0)?;
/// let [square, fourth] = materialize_all([w.square(), w.square().square()])?;
/// assert_eq!((square + fourth).grad(&w).item()?, 114.0);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// As for [`Expr::eval`].
#[track_caller]
pub fn materialize_all<'a, M: Many<Item = Expr<'a>>>(values: M) -> Result<M::Of<Expr<'a>>> {
    let mut values = Vec::from_iter(values);
    let pending = values.iter().filter(|value| !value.is_materialized());
    let blobs = eval_all(Vec::from_iter(pending.cloned()))?;
    for (value, blob) in values.iter_mut().filter(|value| !value.is_materialized()).zip(blobs) {
        let (held, has_history) =
            (Expr::from(blob), value.0.result.carries_gradients() || value.0.has_statistics);
        *value =
            if has_history { held.marked(Mark::Materialized, Some(value.clone())) } else { held };
    }
    Ok(M::collect(values.into_iter()))
}
