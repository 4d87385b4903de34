//! Launches the kernels of an expression.

use smallvec::SmallVec;

use super::{
    Expr,
    flat::Flat,
    graph::{Bindings, Form, Graph, ValueId},
    plan::Plan,
    planner::{Computed, Located, Needs, Planner},
};
use crate::{
    base::Result,
    blob::{
        Blob, View, ViewMut,
        launch::{self, ViewProgram},
    },
    context::Session,
    kernels::{ClassLoss, Normalize, Softmax, Source},
    memory::Access,
};

pub fn evaluate(session: &Session, expr: &Expr) -> Result<Blob> {
    let graph = Graph::check(&expr.0, Some(Bindings::default()), None)?;
    let mut blob = Blob::unwritten(graph[graph.root].shape.clone(), graph[graph.root].dtype)?;
    run(session, &graph, blob.view_mut())?;
    Ok(blob)
}

pub fn assign_to(
    session: &Session,
    mut dst: ViewMut,
    expr: &Expr,
    bindings: Bindings,
) -> Result<()> {
    if let Some(program) = Flat::new(dst.dtype()).lower(&expr.0, bindings, &dst, session.fusion) {
        return launch::eval(session, program, &mut dst);
    }
    let mut graph = Graph::check(&expr.0, Some(bindings), Some(dst.dtype()))?;
    graph.fit(dst.shape(), dst.dtype())?;
    run(session, &graph, dst)
}

/// Only the last kernel writes `dst`, so an error before it leaves that as it was.
fn run(session: &Session, graph: &Graph, dst: ViewMut) -> Result<()> {
    let (root, mut dst) = peel(graph, dst)?;
    let mut computed = Computed::default();
    let mut pending = SmallVec::<[ValueId; 16]>::new();
    loop {
        let (id, is_last) = (pending.last().copied().unwrap_or(root), pending.is_empty());
        let (shape, dtype) = if is_last {
            (dst.shape(), dst.dtype())
        } else {
            (&graph[id].shape, graph[id].stored_dtype())
        };
        let planner = Planner {
            graph,
            fusion: session.fusion,
            computed: &computed,
            destination: dst.layout(),
            is_last,
        };
        let mut plan = Plan::default();
        if let Err(Needs(first)) = planner.plan(&mut plan, id, shape, dtype) {
            pending.push(first);
            continue;
        }
        let kernel = planner.kernel_of(id, shape);
        let step = Launch { session, graph, computed: &computed, plan: &plan, id, kernel };
        if is_last {
            return step.write(None, &mut dst);
        }
        let mut blob = Blob::unwritten(shape.clone(), dtype)?;
        step.write(Some(&dst.view()), &mut blob.view_mut())?;
        computed.insert(id, blob);
        pending.pop();
    }
}

/// Moves transposes and reshapes from the root to the destination, so that a kernel under them
/// writes there directly.
fn peel<'a>(graph: &Graph, mut dst: ViewMut<'a>) -> Result<(ValueId, ViewMut<'a>)> {
    let mut root = graph.root;
    while let (form @ (Form::Swap(..) | Form::Reshape), args) =
        (graph[root].form, &graph[root].args)
        && graph[root].shape == *dst.shape()
        && !graph.reads_destination()
    {
        let inner = &graph[args[0]].shape;
        dst = match form {
            Form::Swap(a, b) => dst.swap_axes(a as isize, b as isize)?,
            _ if dst.layout().try_reshape(inner).is_some() => dst.reshape(inner)?,
            _ => break,
        };
        root = args[0];
    }
    Ok((root, dst))
}

struct Launch<'a, 'g> {
    session: &'a Session,
    graph: &'a Graph<'g>,
    computed: &'a Computed,
    plan: &'a Plan,
    id: ValueId,
    /// The form of the value, where that has a kernel of its own.
    kernel: Option<Form<'g>>,
}

impl Launch<'_, '_> {
    /// `destination` is there to be read, unless it is the `output`.
    fn write(&self, destination: Option<&View>, output: &mut ViewMut) -> Result<()> {
        let Launch { session, graph, plan: Plan { region, operands }, .. } = *self;
        let view = |located| self.view(located, destination);
        let mut inputs: SmallVec<[View; 4]> = region.inputs.iter().map(view).collect();
        let operands: SmallVec<[Option<View>; 2]> =
            operands.iter().map(|operand| operand.as_ref().map(view)).collect();
        let (steps, scalars) = (&region.steps[..], &region.scalars[..]);

        match (self.kernel, &operands[..]) {
            (None, [Some(a), Some(b)]) => {
                let shape = launch::product_shape(a.shape(), b.shape())?;
                if shape != *output.shape() {
                    inputs = inputs
                        .into_iter()
                        .map(|input| input.reshape(&shape))
                        .collect::<Result<_>>()?;
                }
                let scaling = region.as_scaling();
                let epilogue =
                    scaling.is_none().then_some(ViewProgram { steps, scalars, inputs: &inputs });
                output.conform(session, &shape, |output| {
                    launch::matmul(session, scaling.unwrap_or([1.0, 0.0]), [a, b], epilogue, output)
                })
            }
            (None, _) => {
                launch::eval(session, ViewProgram { steps, scalars, inputs: &inputs }, output)
            }
            (Some(Form::Reduce(reducer, set)), _) => {
                let shape = &graph[graph[self.id].args[0]].shape;
                launch::reduce(
                    session,
                    reducer,
                    ViewProgram { steps, scalars, inputs: &inputs },
                    (shape, set),
                    output,
                )
            }
            (Some(form), operands) => self.write_rows(form, operands, output),
        }
    }

    fn write_rows(
        &self,
        form: Form,
        operands: &[Option<View>],
        output: &mut ViewMut,
    ) -> Result<()> {
        let session = self.session;
        let (source, access) = match &operands[0] {
            Some(view) => (Source::Input(view.input(session)?), Access::Overwrite),
            None => (Source::Output, Access::Update),
        };
        match (form, operands) {
            (Form::SoftmaxGrad(options), [_, Some(labels)]) => {
                let targets = labels.targets(session, options, output.shape()[1])?;
                output.write(session, access, |grad| {
                    session.launch().loss(ClassLoss::SoftmaxGrad { probs: source, targets, grad })
                })
            }
            (Form::Softmax { axis, log }, _) => output.write(session, access, |output| {
                session.launch().softmax(Softmax { axis, log, source, output })
            }),
            (Form::Normalize(eps), _) => output.write(session, access, |output| {
                session.launch().normalize(Normalize { eps, source, output })
            }),
            _ => unreachable!("the planner gives no other kernel such operands"),
        }
    }

    fn view<'v>(&'v self, located: &'v Located, destination: Option<&'v View>) -> View<'v> {
        let whole = match (self.computed.get(located.value), self.graph[located.value].form) {
            (Some(blob), _) => blob.view(),
            (None, Form::View(view)) => view.reborrow(),
            (None, _) => {
                destination.expect("the last kernel reads the destination as its output").reborrow()
            }
        };
        match located.layout.as_deref() {
            Some(layout) => whole.through(layout.into()),
            None => whole,
        }
    }
}
