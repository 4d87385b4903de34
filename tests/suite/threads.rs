//! Contexts and their helper threads in unusual places, such as thread exit, rayon tasks and forked processes. Results
//! must always be bit-identical.

use std::{
    cell::RefCell,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Barrier, LazyLock, mpsc},
    thread,
};

use blobmath::{DType::*, kernels::*, *};
use rayon::prelude::*;

use crate::common::{register, *};

/// Large enough for helpers to take part.
fn work() -> Vec<u64> {
    current::seed(3).unwrap();
    let (x, w) = (noise([150, 200], F32), noise([200, 130], F32));
    bits(dot(&x, &w).gelu().softmax(0).eval().unwrap())
}

static EXPECTED: LazyLock<Vec<u64>> = LazyLock::new(|| on(&Device::cpu(), 1, || Ok(work())));

fn gets_the_same_bits() -> bool {
    work() == *EXPECTED
}

fn context(threads: usize) -> Context {
    Context::builder(Device::cpu()).threads(threads).build().unwrap()
}

#[test]
fn sixty_four_threads_work_at_once() {
    let (start, mut shared) = (&Barrier::new(64), noise([200, 130], F32));
    shared.keep_packed(true);
    let product =
        || bits(dot(shared.slice(1, ..100).unwrap().t().unwrap(), &shared).eval().unwrap());
    let products = thread::scope(|scope| {
        let threads = Vec::from_iter((0..64).map(|index| {
            scope.spawn(move || {
                if index % 4 > 0 {
                    context(index % 4).pin().unwrap();
                }
                start.wait();
                let product = product();
                assert!((0..3).all(|_| gets_the_same_bits()));
                product
            })
        }));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    });
    assert!(products == vec![product(); 64]);
}

#[test]
fn contexts_nest_deeply_and_keep_their_own_generators() {
    fn nest(depth: u64) {
        context(2).run(|| {
            assert!(gets_the_same_bits());
            current::seed(depth).unwrap();
            (depth > 0).then(|| nest(depth - 1));
            assert_eq!(current::rng_state().unwrap(), [depth, 0]);
        });
    }
    nest(20);
}

#[test]
fn a_context_moves_from_thread_to_thread() {
    let mut traveller = context(2);
    for _ in 0..20 {
        let visit = move || (traveller.run(gets_the_same_bits), traveller);
        let (is_right, back) = thread::spawn(visit).join().unwrap();
        assert!(is_right);
        traveller = back;
    }
    assert!(traveller.run(current::stats).unwrap().kernel_calls >= 20 * 4);
}

#[test]
fn contexts_blobs_and_expressions_may_be_dropped_as_their_thread_exits() {
    struct Leftovers(Context, Blob, Expr<'static>, mpsc::Sender<Result<f64>>);
    impl Drop for Leftovers {
        fn drop(&mut self) {
            let Leftovers(context, blob, expr, sender) = self;
            sender
                .send(context.run(|| (&*blob + expr.clone()).t().reduce_all(Reducer::Sum).item()))
                .unwrap();
        }
    }
    thread_local!(static LEFTOVERS: RefCell<Option<Leftovers>> = const { RefCell::new(None) });
    for (device, is_first) in PRESENT.iter().flat_map(|device| [(device, true), (device, false)]) {
        let (sender, outcome) = mpsc::channel();
        let exiting = thread::spawn(move || {
            // The order of first use decides whether the library's thread-locals are gone by then.
            is_first.then(|| LEFTOVERS.take());
            Context::new(device.clone()).unwrap().pin().unwrap();
            LEFTOVERS.set(Some(Leftovers(context(2), m(F32), range(0f32, 3.0, 1.0, 1), sender)));
        });
        exiting.join().unwrap();
        match outcome.recv().unwrap() {
            Ok(sum) => assert_eq!(sum, 27.0),
            late => assert_error(late, ErrorKind::Device, &["destroyed"]),
        }
    }
}

#[test]
fn rayon_tasks_may_compute_and_run_contexts_of_their_own() {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
    // While a thread waits in `join`, it runs other tasks under this task's context.
    let task = |index| match index % 2 {
        0 => gets_the_same_bits(),
        _ => context(2).run(|| rayon::join(gets_the_same_bits, gets_the_same_bits) == (true, true)),
    };
    assert!(pool.install(|| (0..40).into_par_iter().all(task)));
}

#[test]
fn a_context_works_on_after_a_panic_in_a_kernel_or_a_closure() {
    struct Panicky(Box<dyn Kernels>);
    impl Kernels for Panicky {
        fn base(&self) -> Option<&dyn Kernels> {
            Some(&*self.0)
        }
        fn run(&self, call: Call) -> Result<()> {
            if call.name() == "layer_norm" { resume_unwind(Box::new(())) } else { self.0.run(call) }
        }
    }
    let device = register("panicky", |setup| open(&Device::cpu(), setup).map(Panicky)).unwrap();
    on(&device, 2, || {
        let mut x = m(F32);
        let live = current::stats()?.bytes_live;
        assert!(
            catch_unwind(AssertUnwindSafe(|| update(&mut x, |x| x.exp().layer_norm(1.0)))).is_err()
        );
        assert!(
            catch_unwind(AssertUnwindSafe(|| update(&mut x, |_| resume_unwind(Box::new(())))))
                .is_err()
        );
        assert_eq!(current::stats()?.bytes_live, live);
        assert_values(x, 1..=6);
        assert!(gets_the_same_bits());
        Ok(())
    });
}

#[cfg(target_os = "linux")]
mod fork {
    #![allow(unsafe_code)]

    use super::*;

    #[test]
    fn the_child_computes_on_the_cpu_and_refuses_the_gpus() {
        crate::environment::rerun(&[], &["--ignored", "fork_while_helpers_are_busy"]);
    }

    #[test]
    #[ignore = "the test above runs it, alone in a process"]
    fn fork_while_helpers_are_busy() {
        let mut gpus = Vec::from_iter(GPUS.iter().map(|it| Context::new(it.clone()).unwrap()));
        let on_gpus = Vec::from_iter(gpus.iter_mut().map(|gpu| gpu.run(|| m(F32))));
        let mut inherited = Some((gpus, on_gpus));
        for _ in 0..30 {
            // The helper threads of this call are still active at the fork.
            assert!(gets_the_same_bits());
            in_a_child(|| {
                assert!(gets_the_same_bits() && context(2).run(gets_the_same_bits));
                assert!(thread::spawn(gets_the_same_bits).join().unwrap());
                let (gpus, blobs) = inherited.take().unwrap();
                for (mut gpu, blob) in gpus.into_iter().zip(blobs) {
                    assert_error(gpu.run(|| scale(2, &mut [1f32])), ErrorKind::Device, &["forked"]);
                    assert_error(blob.to_vec::<f32>(), ErrorKind::Device, &["forked"]);
                }
            });
        }
    }

    fn in_a_child(body: impl FnOnce()) {
        let mut status = 0;
        // SAFETY: the child leaves by `_exit`, or by the alarm if it hangs.
        unsafe {
            match libc::fork() {
                0 => {
                    libc::alarm(120);
                    libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
                }
                child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
            }
        }
        assert_eq!(status, 0);
    }
}
