//! Kernel fusion: assigns each value to one kernel, working from the results down to the operands.
//!
//! An element-wise value that only one kernel reads, through one path of views, is computed inside that kernel. Any
//! other element-wise value is stored: as one more output of a pass over the same elements if possible, and otherwise
//! by a kernel of its own. A value that is not element-wise, such as a matrix product or a reduction, is the *head* of
//! a kernel. The pass visits readers before the values that they read, so it creates the kernels in the reverse of the
//! order in which they run.
//!
//! # Example
//!
//! A linear layer whose rows are then normalised, on the CPU. `x` is `(64,128)`, `w` is `(128,256)` and `b` is
//! `(256,)`, all `f32`.
//!
//! ```text
//! let h = (dot(&x, &w) + &b).relu();
//! let y = (&h / h.clone().square().sum(keepdims(1)).sqrt()).eval()?;
//!
//! The pass visits the values from the last to the first:
//!
//! value              shape     becomes                 because
//! 9  div(5, 8)       (64,256)  output of new kernel 0  it is the result
//! 8  sqrt(7)         (64,1)    output of new kernel 1  kernel 0 would compute each root 256 times
//! 7  sum(6)          (64,1)    head of new kernel 2    a reduction has no epilogue, so it cannot join kernel 1
//! 6  square(5)       (64,256)  a step of kernel 2      only kernel 2 reads it
//! 5  relu(4)         (64,256)  output of new kernel 3  kernels 0 and 2 both read it, so it is stored
//! 4  add(2, 3)       (64,256)  a step of kernel 3      only kernel 3 reads it
//! 3  b                         read from memory
//! 2  dot(0, 1)       (64,256)  head of kernel 3        only kernel 3 reads it, and its steps can be an epilogue
//! 1  w, and 0  x               read from memory
//!
//! The kernels run in the reverse order, as four calls:
//!
//! kernel 3  matmul  h = relu(x w + b)      the addition and the ReLU are the epilogue
//! kernel 2  reduce  s = sum(square(h))     the squares are never stored
//! kernel 1  eval    r = sqrt(s)            `emit` makes this overwrite s
//! kernel 0  eval    y = h / r              `emit` makes this overwrite h
//! ```
//!
//! On a GPU a launch costs more than the repeated roots, so the `sqrt` becomes a step of the division's kernel.

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::{
    calls::{Place, as_scaling},
    estimate::{Estimate, estimate},
    values::{Role, ValueId, Values},
};
use crate::{
    base::{Relayout, Shape},
    context::Session,
    expr::graph::Operation,
    table::{Arg, Op, OutputDType, Pass, Step},
};

/// The cost in cycles of one more kernel launch: on the host, and on a device with its own memory.
const LAUNCH_COSTS: [usize; 2] = [1 << 10, 1 << 20];
/// A range promises to take no memory, so it is stored only if that saves the cost of this many launches.
const RANGE_LAUNCHES: usize = 192;
/// The most views between a kernel and a value that is computed inside it.
const MAX_PATH: u8 = 8;
/// The most results of other kernels that one element-wise pass may keep alive.
const MAX_HELD: usize = 4;
/// Unrelated results share a pass only while it reads and writes at most this many arrays.
const MAX_STREAMS: usize = 12;

pub type KernelId = u32;

#[derive(Clone)]
pub struct FusedKernel {
    /// The value that is not element-wise, which decides the kernel's operation. `None` means a purely element-wise
    /// `Eval`.
    pub head: Option<ValueId>,
    /// A value with the shape that the kernel's program iterates over.
    pub over: ValueId,
    pub outputs: SmallVec<[ValueId; 2]>,
    /// Whether the kernel writes destinations, and so runs after all other kernels.
    pub is_last: bool,
    /// Upper bounds on the steps and the inputs of the program.
    pub steps: usize,
    pub inputs: usize,
    /// The number of inputs that have as many elements as the kernel's own shape.
    pub large_inputs: usize,
    pub cost: u32,
    held: usize,
    streams: usize,
    /// Whether no other output may join the kernel. An epilogue and a part of a concat must have a single output.
    stays_single: bool,
}

/// Where a program reads a value: the kernel, and the innermost of the views between that kernel and the value.
#[derive(Clone, Copy, PartialEq)]
struct Site {
    kernel: KernelId,
    path: Option<ValueId>,
    depth: u8,
}

#[derive(Clone, Copy, Default)]
struct Reads {
    /// The site that read the value most recently.
    site: Option<Site>,
    needs_memory: bool,
    /// The reader that runs first, and whether it reads the value plainly: each element only at the position that it is
    /// computing.
    earliest: Option<(KernelId, bool)>,
}

pub struct Fused {
    pub kernels: Vec<FusedKernel>,
    /// For each value, the kernel that stores it as an output, if any.
    pub stored_by: Vec<Option<KernelId>>,
    /// For each value, whether all its readers read it element for element, with no view or broadcast in between.
    pub is_read_plainly: Vec<bool>,
    /// For each view inside a kernel, the next view on the path up to the kernel's output.
    pub outer: Vec<Option<ValueId>>,
}

struct Fusing<'a> {
    values: &'a Values,
    estimates: Vec<Estimate>,
    reads: Vec<Reads>,
    fused: Fused,
    /// For each component and for each shape, the element-wise pass that was most recently created or joined.
    by_component: Vec<Option<KernelId>>,
    by_shape: FxHashMap<&'a Shape, KernelId>,
    launch_cost: usize,
}

pub fn fuse(session: &Session, values: &Values) -> Fused {
    let len = values.len();
    let mut fusing = Fusing {
        values,
        estimates: estimate(values),
        reads: vec![Reads::default(); len],
        fused: Fused {
            kernels: Vec::new(),
            stored_by: vec![None; len],
            is_read_plainly: vec![true; len],
            outer: vec![None; len],
        },
        by_component: vec![None; len],
        by_shape: FxHashMap::default(),
        launch_cost: LAUNCH_COSTS[usize::from(session.transfers.device.is_some())],
    };
    (0..len as ValueId).rev().for_each(|id| fusing.place(id));
    fusing.fused
}

impl Fused {
    /// Applies the views of `path` to the layout of a value below them, and returns the layout as the kernel sees it.
    /// Returns `None` if strides cannot express that.
    pub fn follow(
        &self,
        values: &Values,
        mut layout: Relayout,
        mut path: Option<ValueId>,
    ) -> Option<Relayout> {
        while let Some(id) = path {
            layout = values[id].relay(layout.broadcast(&values[values[id].args[0]].shape))?;
            path = self.outer[id as usize];
        }
        Some(layout)
    }
}

impl FusedKernel {
    /// Whether the kernel stays within the kernel table's limits if it gains these numbers of steps, inputs and
    /// outputs.
    pub fn has_room(&self, values: &Values, [steps, inputs, outputs]: [usize; 3]) -> bool {
        let outputs = self.outputs.len() + outputs;
        // If there are several outputs, each may need an extra step that copies it.
        let copies = if outputs > 1 { outputs } else { 0 };
        self.steps + steps + copies <= values.limits.steps
            && self.inputs + inputs + outputs - 1 <= values.limits.inputs
            && outputs <= Pass::MAX_OUTPUTS
    }
}

impl Fusing<'_> {
    fn place(&mut self, id: ValueId) {
        let (value, reads) = (&self.values[id], self.reads[id as usize]);
        let is_output = value.is_wanted();
        let site = reads.site.filter(|_| {
            !reads.needs_memory && !is_output && !self.estimates[id as usize].is_cut_off
        });
        match (value.role, reads.earliest) {
            (Role::Leaf(_) | Role::Scalar(_) | Role::Output, _) => {}
            (Role::Call(_), _) if self.values.outputs(id).len() > 1 => self.place_outputs(id),
            (_, None) if !is_output => {}
            (_, Some((earliest, _))) if value.is_view() => {
                match site
                    .filter(|site| site.depth < MAX_PATH && self.values[value.base].op().is_some())
                {
                    Some(site) => {
                        self.fused.outer[id as usize] = site.path;
                        self.read(
                            value.args[0],
                            Site { path: Some(id), depth: site.depth + 1, ..site },
                        );
                    }
                    None => self.read_from_memory(value.args[0], earliest),
                }
            }
            _ if value.op().is_none() => self.place_head(id, site),
            _ => match site.filter(|&site| self.can_inline(id, site)) {
                Some(site) => self.compute_at(id, site, true),
                None => self.store(id, is_output),
            },
        }
    }

    /// Places a call with several outputs, all of which it writes to scratch.
    fn place_outputs(&mut self, head: ValueId) {
        let outputs = self.values.outputs(head);
        let is_needed =
            |id| self.values[id].is_result || self.reads[id as usize].earliest.is_some();
        if outputs.clone().any(is_needed) {
            self.place_head(head, None);
            let kernel = self.fused.kernels.len() - 1;
            outputs
                .clone()
                .for_each(|id| self.fused.stored_by[id as usize] = Some(kernel as KernelId));
            self.fused.kernels[kernel].outputs = outputs.collect();
        }
    }

    /// Places a value that is not element-wise as the head of a kernel. It takes over its reader's kernel if the two
    /// can be fused, and otherwise gets a new kernel.
    fn place_head(&mut self, id: ValueId, site: Option<Site>) {
        let values = self.values;
        let reader =
            site.filter(|site| site.path.is_none()).map(|site| site.kernel).filter(|&reader| {
                let kernel = &self.fused.kernels[reader as usize];
                let [output] = kernel.outputs[..] else { return false };
                let is_stored_as_it_is = matches!(values[output].role, Role::Store(_))
                    && values[output].args[0] == id
                    && self.can_write(id, output);
                let takes_the_rest = || {
                    values[id].takes_epilogue() && values.limits.epilogues
                        || matches!(values[id].role, Role::Apply(Operation::Dot))
                            && self.is_scaling(output, id)
                };
                kernel.head.is_none()
                    && !(kernel.is_last && values.commits_together)
                    && values[output].shape == values[id].shape
                    && (is_stored_as_it_is || takes_the_rest())
            });
        let index = reader.unwrap_or_else(|| self.new_kernel(id));
        let kernel = &mut self.fused.kernels[index as usize];
        kernel.head = Some(id);
        if values[id].reduced_axes().is_some() {
            (kernel.over, kernel.inputs, kernel.held) = (values[id].args[0], 1, 0);
            return self.read(values[id].args[0], Site { kernel: index, path: None, depth: 0 });
        }
        values[id].args.iter().for_each(|&arg| self.read_from_memory(arg, index));
    }

    /// Whether the kernel of `head` can write directly into the memory that `store` writes.
    fn can_write(&self, head: ValueId, store: ValueId) -> bool {
        let values = self.values;
        let keeps_dtype = values[head].stored_dtype() == values[store].stored_dtype();
        match (values[head].role, values[store].role) {
            (Role::Apply(Operation::Concat(_)), _) => false,
            // A user's kernel and a loop need a dense output, and may fail after writing part of it.
            (Role::Call(traits), _) if traits.has_host_kernel || traits.is_loop => false,
            // Unless it updates the destination itself, this call would first copy its target there, and might fail
            // after that.
            (Role::Call(traits), Role::Store(Some(_))) if traits.first_input.is_updated() => {
                keeps_dtype && self.is_overwritten(values[head].args[0], store)
            }
            (Role::Call(traits), _) => keeps_dtype || traits.output_dtype == OutputDType::Wide,
            _ => true,
        }
    }

    /// Whether `id` is the destination that `output` writes, element for element.
    fn is_overwritten(&self, id: ValueId, output: ValueId) -> bool {
        let (value, output) = (&self.values[id], &self.values[output]);
        matches!((self.values[value.base].role, output.role), (Role::Leaf(Place::Destination(a)), Role::Store(Some(b))) if a == b)
            && value.layout == output.layout
    }

    /// Whether `output` is `alpha * product + beta * destination`, which every kernel table can compute in one call.
    fn is_scaling(&self, output: ValueId, product: ValueId) -> bool {
        let values = self.values;
        let top =
            if let Role::Store(_) = values[output].role { values[output].args[0] } else { output };
        let arg = |(position, &id): (usize, &ValueId)| match values[id].is_scalar() {
            true => Some(Arg::Scalar(position as u16)),
            false if id == product => Some(Arg::Product),
            false => self.is_overwritten(id, output).then_some(Arg::Output(0)),
        };
        let args: Option<SmallVec<[Arg; 4]>> =
            values[top].args.iter().enumerate().map(arg).collect();
        let is_zero = |position: u16| matches!(values[values[top].args[usize::from(position)]].role, Role::Scalar(it) if it.is_zero);
        let step =
            values[top].op().zip(args).map(|(op, args)| Step::new(op, values[top].dtype, &args));
        step.is_some_and(|step| as_scaling(&step, is_zero).is_some())
    }

    fn can_inline(&self, id: ValueId, site: Site) -> bool {
        let follows = |&arg: &ValueId| {
            self.values[arg].is_scalar()
                || self.fused.follow(self.values, self.values.layout(arg), site.path).is_some()
        };
        !self.is_worth_hoisting(id, site.kernel)
            && self.fits(id, site, true, 0)
            && (site.path.is_none() || self.values[id].args.iter().all(follows))
    }

    /// Whether a value is better computed once and stored, because `kernel` broadcasts it and would otherwise recompute
    /// it many times.
    fn is_worth_hoisting(&self, id: ValueId, kernel: KernelId) -> bool {
        let (estimate, len) = (self.estimates[id as usize], self.values[id].len());
        let repeats =
            self.values[self.fused.kernels[kernel as usize].over].len().saturating_sub(len);
        let launches = match estimate {
            Estimate { product: Some(_), .. } => 0,
            Estimate { streams: 0, .. } => RANGE_LAUNCHES,
            _ => 1,
        };
        // Storing the value and reading it back takes about two cycles for eight elements.
        repeats.saturating_mul(estimate.cost as usize) / 8 > launches * self.launch_cost + len / 4
    }

    /// Returns the numbers of steps, inputs, large inputs and held results that computing `id` at `site` would add to
    /// the kernel.
    fn needs(&self, id: ValueId, site: Site) -> [usize; 4] {
        let (values, value) = (self.values, &self.values[id]);
        let is_new = |&(position, &arg): &(usize, &ValueId)| {
            !values[arg].is_scalar()
                && self.reads[arg as usize].site != Some(site)
                && !value.args[..position].contains(&arg)
        };
        let new = || {
            value.args.iter().enumerate().filter(is_new).map(|(_, &arg)| &values[values[arg].base])
        };
        let len = values[self.fused.kernels[site.kernel as usize].over].len();
        let large = || new().filter(|arg| arg.len() == len);
        let held = large().filter(|arg| arg.is_computed() && arg.op().is_none());
        [usize::from(value.op() != Some(Op::Copy)), new().count(), large().count(), held.count()]
    }

    /// Whether the kernel at `site` has room to compute `id`. `is_an_input` means that the kernel has counted `id` as
    /// an input so far, which it then no longer needs.
    fn fits(&self, id: ValueId, site: Site, is_an_input: bool, outputs: usize) -> bool {
        let (kernel, [steps, inputs, _, held]) =
            (&self.fused.kernels[site.kernel as usize], self.needs(id, site));
        let inputs = inputs.saturating_sub(is_an_input.into());
        kernel.has_room(self.values, [steps, inputs, outputs])
            && (held == 0 || kernel.held + held <= MAX_HELD)
    }

    fn compute_at(&mut self, id: ValueId, site: Site, is_an_input: bool) {
        let (value, [steps, inputs, large, held]) = (&self.values[id], self.needs(id, site));
        let kernel = &mut self.fused.kernels[site.kernel as usize];
        kernel.steps += steps;
        kernel.inputs = kernel.inputs + inputs - usize::from(is_an_input);
        let was_large = is_an_input && value.len() == self.values[kernel.over].len();
        kernel.large_inputs = (kernel.large_inputs + large).saturating_sub(was_large.into());
        kernel.cost += value.op().map_or(0, Op::cost);
        kernel.held += held;
        self.values[id].args.iter().for_each(|&arg| self.read(arg, site));
    }

    /// Stores an element-wise value: as one more output of an existing pass if possible, and otherwise with a new
    /// kernel.
    fn store(&mut self, id: ValueId, is_output: bool) {
        let (value, estimate) = (&self.values[id], self.estimates[id as usize]);
        let (earliest, is_last) =
            (self.reads[id as usize].earliest, matches!(value.role, Role::Store(Some(_))));
        let stays_single = value.base != id
            || estimate.product.is_some() && !(is_last && self.values.commits_together);
        let (streams, most_streams) = (
            (estimate.streams as usize).saturating_add(1),
            MAX_STREAMS.min(self.values.limits.inputs + 1),
        );

        let site = |kernel| Site { kernel, path: None, depth: 0 };
        let is_reader = |index| earliest == Some((index, true));
        let can_join = |&index: &KernelId| {
            let kernel = &self.fused.kernels[index as usize];
            (is_reader(index) || earliest.is_none_or(|(reader, _)| reader < index))
                && kernel.head.is_none()
                && !kernel.stays_single
                && kernel.is_last == is_last
                && self.values[kernel.over].shape == value.shape
                && self.fits(id, site(index), is_reader(index), 1)
        };
        let is_light = |&index: &KernelId| {
            is_output && self.fused.kernels[index as usize].streams + streams <= most_streams
        };
        let candidates = [
            earliest.map(|(reader, _)| reader),
            self.by_component[estimate.component as usize],
            self.by_shape.get(&value.shape).copied().filter(is_light),
        ];
        let joined = candidates.into_iter().flatten().filter(|_| !stays_single).find(can_join);

        let index = joined.unwrap_or_else(|| self.new_kernel(id));
        let kernel = &mut self.fused.kernels[index as usize];
        kernel.outputs.extend(joined.map(|_| id));
        (kernel.is_last, kernel.stays_single) = (is_last, stays_single);
        kernel.streams = kernel.streams.saturating_add(streams);
        self.fused.stored_by[id as usize] = Some(index);
        if !stays_single {
            self.by_component[estimate.component as usize] = Some(index);
            self.by_shape.insert(&value.shape, index);
        }
        self.compute_at(id, site(index), is_reader(index));
    }

    fn new_kernel(&mut self, output: ValueId) -> KernelId {
        let index = self.fused.kernels.len() as KernelId;
        self.fused.kernels.push(FusedKernel {
            head: None,
            over: output,
            outputs: smallvec![output],
            is_last: false,
            steps: 0,
            inputs: 0,
            large_inputs: 0,
            cost: 0,
            held: 0,
            streams: 0,
            stays_single: false,
        });
        self.fused.stored_by[output as usize] = Some(index);
        index
    }

    /// Records that the program at `site` reads `id`.
    fn read(&mut self, id: ValueId, site: Site) {
        let over = self.fused.kernels[site.kernel as usize].over;
        self.note_reader(
            id,
            site.kernel,
            site.path.is_none() && self.values[id].shape == self.values[over].shape,
        );
        let reads = &mut self.reads[id as usize];
        reads.needs_memory |= reads.site.replace(site).is_some_and(|other| other != site);
    }

    fn read_from_memory(&mut self, id: ValueId, kernel: KernelId) {
        self.note_reader(id, kernel, false);
        self.reads[id as usize].needs_memory = true;
    }

    fn note_reader(&mut self, id: ValueId, kernel: KernelId, is_plain: bool) {
        self.fused.is_read_plainly[id as usize] &= is_plain;
        let earliest = &mut self.reads[id as usize].earliest;
        *earliest = Some(match *earliest {
            Some((same, so_far)) if same == kernel => (kernel, so_far && is_plain),
            Some(earlier @ (other, _)) if other > kernel => earlier,
            _ => (kernel, is_plain),
        });
    }
}
