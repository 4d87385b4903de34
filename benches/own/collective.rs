//! Measures the all-reduce and data-parallel training figures of `docs/distributed.md`. Run it with
//! `cargo bench -p blobmath-benches --features mpi --bench collective`.
//!
//! Unless `mpiexec` has started it, it relaunches itself on two ranks.

use std::{env, process::Command, time::Instant};

use blobmath::{
    DType::*,
    collective::{
        Team,
        mpi::{collective::SystemOperation, topology::SimpleCommunicator, traits::*},
    },
    *,
};
use blobmath_examples::train::model::{self, Mlp};

const ROUNDS: usize = 15;

fn main() -> Result<()> {
    if ["PMI_RANK", "PMIX_RANK"].iter().all(|name| env::var_os(name).is_none()) {
        let job =
            Command::new("mpiexec").args(["-n", "2"]).arg(env::current_exe().unwrap()).status();
        assert!(job.expect("mpiexec starts").success());
        return Ok(());
    }
    let team = Team::world()?;
    Context::builder(Device::cpu()).threads(1).seed(0).build()?.pin()?;
    let mut report = Vec::new();
    for bytes in [4, 64 << 10, 1 << 20, 64 << 20] {
        let [ours, bare] = all_reduce(&team, bytes)?;
        report.push(format!(
            "all_reduce of {bytes:>8} bytes {:>9.1} µs, {:.2} x MPI_Allreduce",
            ours * 1e6,
            bare / ours
        ));
    }
    for batch in [32, 128, 512, 2048] {
        let [alone, together] = training_step(&team, batch)?;
        let (size, gain) = (team.size(), alone / together);
        report.push(format!(
            "step on {batch:>4} examples {:>9.1} µs alone, {gain:.2} x on {size} ranks",
            alone * 1e6
        ));
    }
    if team.rank() == 0 {
        println!("{}", report.join("\n"));
    }
    Ok(())
}

/// Times our all-reduce, and a bare `MPI_Allreduce` into a second buffer.
fn all_reduce(team: &Team, bytes: usize) -> Result<[f64; 2]> {
    let (own, world) = (vec![1e-30f32; bytes / 4], SimpleCommunicator::world());
    let (mut ours, mut bare) = (Blob::full([own.len()], 1e-30f32)?, own.clone());
    let mut contenders: [&mut dyn FnMut() -> Result<()>; 2] =
        [&mut || team.all_reduce(Reducer::Sum, &mut ours), &mut || {
            world.all_reduce_into(&own[..], &mut bare[..], SystemOperation::sum());
            Ok(())
        }];
    medians(&mut contenders, if bytes < 4 << 20 { 4 } else { 1 })
}

/// Times a training step in two ways: on one rank while the others wait, and with the batch split across all ranks.
fn training_step(team: &Team, batch: usize) -> Result<[f64; 2]> {
    let examples = |count| {
        let mut x = Blob::zeros([count, 784], F32)?;
        sample_uniform(0, 1, &mut x)?;
        let model = Mlp::new([784, 256, 128, 10])?;
        Ok::<_, Error>((
            x,
            Blob::zeros([count], U8)?,
            optim::Optimizer::adam(&model, model::RATE)?,
            model,
        ))
    };
    let ((x, labels, mut adam, mut alone), (own_x, own_labels, mut own_adam, mut shared)) =
        (examples(batch)?, examples(batch / team.size())?);
    let mut contenders: [&mut dyn FnMut() -> Result<()>; 2] = [
        &mut || {
            if team.rank() == 0 {
                adam.step(&mut alone, |it| it.loss(&x, &labels)).map(drop)
            } else {
                Ok(())
            }
        },
        &mut || {
            own_adam.backward(&shared, shared.loss(&own_x, &own_labels))?;
            team.all_reduce_many(Reducer::Mean, own_adam.gradients_mut())?;
            own_adam.update(&mut shared)
        },
    ];
    medians(&mut contenders, 4)
}

/// Returns each contender's median time per call, in seconds. Their rounds are interleaved.
fn medians(contenders: &mut [&mut dyn FnMut() -> Result<()>; 2], calls: u32) -> Result<[f64; 2]> {
    let mut samples = [[0.0; ROUNDS]; 2];
    for round in 0..ROUNDS {
        for (contender, samples) in contenders.iter_mut().zip(&mut samples) {
            SimpleCommunicator::world().barrier();
            let start = Instant::now();
            (0..calls).try_for_each(|_| contender())?;
            samples[round] = start.elapsed().as_secs_f64() / f64::from(calls);
        }
    }
    Ok(samples.map(|mut samples| *samples.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1))
}
