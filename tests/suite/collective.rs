//! Collective operations. The tests start their own binary under `mpiexec`, to run one of `each_rank`.
#![cfg(feature = "mpi")]

use std::{env, process::Command, thread};

use blobmath::{DType::*, ErrorKind, Reducer::*, collective::*, *};

use crate::common::*;

fn launch(ranks: usize, test: &str) {
    let mut command = Command::new("mpiexec");
    command.args(["-n", &ranks.to_string()]).arg(env::current_exe().unwrap());
    // A hang would be a fault, and MPICH then ends the job.
    let output = command.args(["--ignored", test]).env("MPIEXEC_TIMEOUT", "600").output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && text.matches("1 passed").count() == ranks, "{text}");
}

#[test]
fn results_are_right_on_any_number_of_ranks() {
    (1..=3).for_each(|ranks| launch(ranks, "each_rank::gets_the_right_results"));
}

#[test]
fn ranks_that_disagree_all_get_an_error() {
    launch(3, "each_rank::hears_of_a_disagreement");
}

#[test]
fn the_application_may_own_mpi() {
    launch(3, "each_rank::uses_the_applications_communicator");
}

#[test]
fn a_team_keeps_mpis_rules_whatever_the_application_has_set() {
    launch(1, "each_rank::keeps_to_the_main_thread_and_its_own_handler");
}

#[test]
#[ignore = "takes 14 GiB of memory"]
fn counts_may_pass_32_bits() {
    launch(2, "each_rank::moves_over_two_gibibytes");
}

mod each_rank {
    use blobmath::collective::mpi::{topology::Color, traits::*};

    use super::*;

    fn every_dtype_and_reducer(team: &Team) -> Result<()> {
        let of_rank = |rank: usize, dtype| {
            let far = [-3e18, 1e19, 127.0, 65_000.0, 2e9][rank..].iter().cycle().take(4).copied();
            let values = far.chain([rank as f64, if rank == 1 { NAN } else { 0.5 }]);
            blob([2, 3], dtype, values.map(|x| if dtype.is_float() { x % 64.0 } else { x }))
        };
        for (dtype, reducer) in
            all_dtypes().flat_map(|dtype| [Sum, Mean, Max, Min].map(|it| (dtype, it)))
        {
            if dtype == Bool && reducer == Sum || !dtype.is_float() && reducer == Mean {
                continue;
            }
            let mut all = Blob::zeros([team.size(), 2, 3], dtype)?;
            for rank in 0..team.size() {
                copy(of_rank(rank, dtype), &mut all.slice_mut(0, rank..=rank)?)?;
            }
            let (mut own, mut gathered) =
                (of_rank(team.rank(), dtype), Blob::zeros(all.shape(), dtype)?);
            if reducer == Max {
                team.all_gather(&own, &mut gathered)?;
                assert_values(gathered, values(&all));
            }
            team.all_reduce(reducer, &mut own)?;
            let wanted = all.expr().reduce(reducer, &[0]).cast(dtype).eval()?;
            assert_values(own, values(wanted));
        }
        Ok(())
    }

    fn views_lists_and_long_messages(team: &Team) -> Result<()> {
        let (rank, size) = (team.rank() as i32, team.size() as i32);
        let ranks_total = size * (size + 1) / 2;
        // One rank has other strides than the rest.
        let mut x = (m(F32).t() * (rank + 1)).eval()?;
        let mut turned = x.t().to_blob()?;
        let mut view = if rank == 1 { turned.view_mut().t()? } else { x.view_mut() };
        team.all_reduce(Sum, &mut view)?;
        assert_values(&view, [1, 4, 2, 5, 3, 6].map(|x| x * ranks_total));
        scale(rank, &mut view)?;
        team.broadcast(team.size() - 1, &mut view.slice(1, 1..)?)?;
        let (kept, sent) = (rank * ranks_total, (size - 1) * ranks_total);
        assert_values(
            if rank == 1 { turned.t() } else { x.view() },
            [kept, 4 * sent, 2 * kept, 5 * sent, 3 * kept, 6 * sent],
        );

        // Added one by one in bf16, 256 + 1 + 1 would stay 256.
        let mut narrow = filled([], BF16, if rank == 0 { 256 } else { 1 });
        team.all_reduce(Sum, &mut narrow)?;
        assert_values(narrow, [if size == 3 { 258 } else { 256 }]);

        let lens = [(3, F32), (1_100_001, F32), (0, F64), (5, F16), (7, I64)]
            .into_iter()
            .chain([(100_000, F32); 12]);
        let counted = |(len, dtype), times: i32| (range(0, len, 1, 1) * times).cast(dtype).eval();
        let mut list = lens.clone().map(|it| counted(it, rank + 1)).collect::<Result<Vec<_>>>()?;
        team.all_reduce_many(Sum, &mut list)?;
        for (got, kind) in list.iter().zip(lens) {
            assert!(all_close(0.0, 0.0, got, counted(kind, ranks_total)?)?, "{kind:?}");
        }

        let long = 1_100_001;
        let mut all = vec![0i32; long as usize * team.size()];
        team.all_gather(range(rank * long, (rank + 1) * long, 1, 1).eval()?, &mut all)?;
        assert!(all.iter().copied().eq(0..size * long));
        team.all_gather([0u8; 0], &mut [0u8; 0])?;
        team.broadcast(0, &mut [0u8; 0])?;
        team.all_reduce_many(Max, Vec::<Blob>::new())
    }

    #[test]
    #[ignore = "the other tests here run it"]
    fn gets_the_right_results() -> Result<()> {
        let team = Team::world()?;
        assert_eq!((team.local_rank(), team.local_size()), (team.rank(), team.size()));
        every_dtype_and_reducer(&team)?;
        views_lists_and_long_messages(&team)?;
        if team.size() == 2 {
            on_gpus(|device| on(device, 1, || views_lists_and_long_messages(&team)));
        }
        Ok(())
    }

    #[test]
    #[ignore = "the other tests here run it"]
    fn hears_of_a_disagreement() -> Result<()> {
        use ErrorKind::{Argument, DType, Device, OutOfMemory, Shape};
        let team = Team::world()?;
        let is_odd = team.rank() == 2;
        let (x, sum) = (&mut m(F32), |x: &mut Blob| team.all_reduce(Sum, x));
        let turned = &mut if is_odd { m(F32).t().to_blob()? } else { m(F32) };
        assert_refused(turned, sum, Shape, &["all_reduce", "(2,3) on rank 0, but (3,2) on rank 2"]);
        assert_refused(
            &mut m(if is_odd { I32 } else { F32 }),
            sum,
            DType,
            &["f32 on rank 0, but i32"],
        );
        assert_refused(x, |x| team.all_reduce_many(Sum, [x, turned]), Shape, &["operand 1"]);
        assert_refused(
            x,
            |x| team.all_reduce_many(Sum, [x].into_iter().skip(is_odd.into())),
            Argument,
            &["of 0 operands"],
        );
        assert_refused(
            x,
            |x| team.all_reduce(if is_odd { Max } else { Sum }, x),
            Argument,
            &["a Max on rank 2"],
        );
        assert_refused(
            x,
            |x| if is_odd { team.broadcast(0, x) } else { sum(x) },
            Argument,
            &["a broadcast from 0"],
        );
        assert_refused(x, |x| team.broadcast(3, x), Argument, &["there are 3 ranks"]);
        assert_refused(x, |x| team.all_reduce(Prod, x), Argument, &["Prod"]);
        assert_refused(&mut m(I32), |x| team.all_reduce(Mean, x), DType, &["must be a float"]);
        let all = &mut Blob::zeros([if is_odd { 5 } else { 6 }], F32)?;
        assert_refused(all, |all| team.all_gather([1f32; 2], all), Shape, &["(3,2)", "(5,)"]);
        let mut small = Context::builder(blobmath::Device::cpu())
            .memory_limit(if is_odd { 0 } else { 1 << 20 })
            .build()?;
        assert_refused(x, |x| small.run(|| sum(x)), OutOfMemory, &["memory limit"]);

        sum(x)?;
        assert_values(&*x, [3, 6, 9, 12, 15, 18]);
        assert_error(
            thread::spawn(|| Team::world().map(drop)).join().unwrap(),
            Device,
            &["another thread"],
        );
        if !is_odd {
            (0..2).for_each(|_| assert_refused(x, sum, Device, &["rank 2 has left"]));
        }
        drop(team);
        assert_error(Team::world(), Device, &["MPI has ended"]);
        Ok(())
    }

    #[test]
    #[ignore = "the other tests here run it"]
    #[allow(unsafe_code)]
    fn keeps_to_the_main_thread_and_its_own_handler() -> Result<()> {
        use std::{
            ffi::c_void,
            sync::atomic::{AtomicBool, Ordering::Relaxed},
        };

        use mpi::{ffi, raw::AsRaw};

        /// MPI calls this as it frees a communicator that has inherited the attribute.
        unsafe extern "C" fn look(
            communicator: ffi::MPI_Comm,
            _: i32,
            _: *mut c_void,
            _: *mut c_void,
        ) -> i32 {
            // SAFETY: the communicator is still alive.
            unsafe {
                let mut handler = ffi::RSMPI_ERRORS_RETURN;
                ffi::MPI_Comm_get_errhandler(communicator, &mut handler);
                IS_FATAL.store(handler == ffi::RSMPI_ERRORS_ARE_FATAL, Relaxed);
            }
            0
        }
        unsafe extern "C" fn inherit(
            _: ffi::MPI_Comm,
            _: i32,
            _: *mut c_void,
            _: *mut c_void,
            _: *mut c_void,
            is_copied: *mut i32,
        ) -> i32 {
            // SAFETY: MPI gives the place for this answer.
            unsafe { *is_copied = 1 };
            0
        }
        static IS_FATAL: AtomicBool = AtomicBool::new(false);

        let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled).unwrap();
        let elsewhere = thread::spawn(|| Team::world().map(drop)).join().unwrap();
        assert_error(elsewhere, ErrorKind::Device, &["MPI is restricted to another thread"]);
        let (world, mut key, nothing) = (universe.world(), 0, std::ptr::null_mut());
        // SAFETY: the communicator is alive, and the functions have MPI's signatures.
        unsafe {
            ffi::MPI_Comm_set_errhandler(world.as_raw(), ffi::RSMPI_ERRORS_RETURN);
            ffi::MPI_Comm_create_keyval(Some(inherit), Some(look), &mut key, nothing);
            ffi::MPI_Comm_set_attr(world.as_raw(), key, nothing);
        }
        drop(Team::of(&world)?);
        assert!(IS_FATAL.load(Relaxed));
        Ok(())
    }

    #[test]
    #[ignore = "the other tests here run it"]
    fn uses_the_applications_communicator() -> Result<()> {
        let universe = mpi::initialize().unwrap();
        let rank = universe.world().rank();
        let half = universe.world().split_by_color(Color::with_value(rank % 2)).unwrap();
        let (team, mut total) = (Team::of(&half)?, [rank + 1]);
        drop((half, Team::world()?));
        team.all_reduce(Sum, &mut total)?;
        assert_eq!((total, team.size()), if rank == 1 { ([2], 1) } else { ([4], 2) });
        drop(universe);
        assert_error(team.all_reduce(Sum, &mut total), ErrorKind::Device, &["MPI has ended"]);
        Ok(())
    }

    #[test]
    #[ignore = "the other tests here run it"]
    fn moves_over_two_gibibytes() -> Result<()> {
        let (team, len) = (Team::world()?, (1 << 31) + 5);
        let mut own = vec![team.rank() as u8 + 1; len];
        let mut all = vec![0u8; 2 * len];
        team.all_gather(&own, &mut all)?;
        assert!(all[..len].iter().all(|&x| x == 1) && all[len..].iter().all(|&x| x == 2));
        team.broadcast(1, &mut own)?;
        team.all_reduce(Sum, &mut own)?;
        assert!(own.iter().all(|&x| x == 4));
        Ok(())
    }
}
