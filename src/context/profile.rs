//! The time that each operation takes, and the work that it does in that time.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fmt, mem,
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::{
    base::{Result, lock, sort_positions_by_key},
    kernels::{
        Arg, ClassLoss, Eval, Fused, FusedOp, Gather, Input, Kernels, Matmul, Normalize, Pass,
        Random, Reduce, Scatter, Softmax, Sort,
    },
};

#[derive(Clone, Copy, Debug, Default)]
struct Work {
    flops: f64,
    bytes: f64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Row {
    calls: u64,
    time: Duration,
    work: Work,
}

/// A row for each operation, and within that for the entry of the table that did most of its work.
#[derive(Clone, Debug, Default)]
pub struct Profile(BTreeMap<[&'static str; 2], Row>);

#[derive(Clone, Default)]
pub struct Profiler(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    profile: Profile,
    /// The kernels of the operation that is under way.
    pending: Vec<(&'static str, Work)>,
}

impl Profiler {
    /// `table`, with the work of each call counted here.
    pub fn watch(&self, table: Box<dyn Kernels>) -> Box<dyn Kernels> {
        Box::new(Watched { table, profiler: self.clone() })
    }

    /// Ends an operation. It has no time if it failed, and no row if it ran no kernel.
    pub fn record(&self, operation: &'static str, time: Option<Duration>) {
        let State { profile, pending } = &mut *lock(&self.0);
        let kernels = mem::take(pending);
        let weight = |(_, work): &&(_, Work)| (work.flops as u64, work.bytes as u64);
        let (Some(time), Some((entry, _))) = (time, kernels.iter().max_by_key(weight)) else {
            return;
        };
        let row = profile.0.entry([operation, entry]).or_default();
        row.calls += 1;
        row.time += time;
        for (_, work) in kernels {
            row.work.flops += work.flops;
            row.work.bytes += work.bytes;
        }
    }

    pub fn profile(&self) -> Profile {
        lock(&self.0).profile.clone()
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let rows: Vec<_> = self.0.iter().collect();
        let mut order = Vec::from_iter(0..rows.len());
        sort_positions_by_key(&mut order, |index| Reverse(rows[index].1.time));
        if !rows.is_empty() {
            write!(
                f,
                "\n\noperation           kernel         calls      total       each      rate"
            )?;
        }
        for ([operation, entry], &Row { calls, time, work }) in
            order.into_iter().map(|index| rows[index])
        {
            let (amount, unit) =
                if work.flops > 0.0 { (work.flops, "GFLOP/s") } else { (work.bytes, "GB/s") };
            let (each, rate) = (time.div_f64(calls as f64), amount / time.as_secs_f64() / 1e9);
            write!(
                f,
                "\n{operation:<20}{entry:<10}{calls:>10}{time:>11.1?}{each:>11.1?}{rate:>10.1} {unit}"
            )?;
        }
        Ok(())
    }
}

struct Watched {
    table: Box<dyn Kernels>,
    profiler: Profiler,
}

macro_rules! counted {
    ($($entry:ident($call:ident: $Call:ident) => $work:expr;)*) => {$(
        fn $entry(&self, $call: $Call<'_>) -> Result<()> {
            lock(&self.profiler.0).pending.push((stringify!($entry), $work));
            self.table.$entry($call)
        }
    )*};
}

impl Kernels for Watched {
    fn base(&self) -> Option<&dyn Kernels> {
        Some(&*self.table)
    }

    fn offers(&self, op: FusedOp) -> bool {
        self.table.offers(op)
    }

    counted! {
        eval(call: Eval) => {
            let old = call.program.uses(Arg::Destination).then_some(&*call.output);
            moving(call.program.inputs.iter().chain(old).chain([&*call.output]))
        };
        reduce(call: Reduce) => moving(call.program.inputs.iter().chain([&*call.output]));
        matmul(call: Matmul) => Work {
            flops: 2.0 * call.output.len() as f64 * call.a.shape()[call.a.shape().len() - 1] as f64,
            ..moving([&call.a, &call.b, &call.output])
        };
        softmax(call: Softmax) => moving([call.source.input().unwrap_or(&call.output), &call.output]);
        normalize(call: Normalize) => moving([call.source.input().unwrap_or(&call.output), &call.output]);
        loss(call: ClassLoss) => match &call {
            ClassLoss::CrossEntropy { logits, grad, .. } => moving([logits].into_iter().chain(grad.as_deref())),
            ClassLoss::SoftmaxGrad { probs, grad, .. } => moving([probs.input().unwrap_or(grad), grad]),
        };
        random(call: Random) => moving([&*call.output]);
        // Of the table, only the rows that are selected count.
        gather(call: Gather) => moving([&call.index, &call.output, &call.output]);
        scatter(call: Scatter) => {
            moving([&call.index, &call.source, &call.source].into_iter().chain(call.accumulate.then_some(&call.source)))
        };
        fused(call: Fused) => match &call {
            Fused::EvalAll { passes } => moving(passes.iter().flat_map(operands_of)),
            Fused::RmsNorm { source, output, .. } => moving([source.input().unwrap_or(output), output]),
        };
        sort(call: Sort) => match &call {
            Sort::ByKey { keys, values, .. } => moving([&**keys, keys, values, values]),
            Sort::TopK { input, values, indices } => moving([input, values, indices]),
        };
    }
}

/// One pass over each operand. What a broadcast repeats counts once.
fn moving<'a>(operands: impl IntoIterator<Item = &'a Input<'a>>) -> Work {
    let in_memory = operands.into_iter().filter(|operand| !operand.is_counter());
    let bytes =
        in_memory.map(|it| it.layout().without_repeats().len() as f64 * it.dtype().size() as f64);
    Work { flops: 0.0, bytes: bytes.sum() }
}

/// An output that is read too comes twice.
fn operands_of<'a>(pass: &'a Pass) -> impl Iterator<Item = &'a Input<'a>> {
    let is_read = |(index, _): &(u16, _)| pass.program.uses(Arg::Output(*index));
    let old = (0..).zip(pass.outputs.iter()).filter(is_read).map(|(_, output)| output);
    pass.program.inputs.iter().chain(pass.outputs.iter().chain(old).map(|output| &**output))
}
