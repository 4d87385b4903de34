//! The limits on what all contexts together cache for reuse. These budgets are process-wide, so each test runs in a
//! process of its own.

use std::{
    env,
    sync::{Barrier, atomic::Ordering::Relaxed},
    thread,
};

use blobmath::{DType::*, *};

use crate::{
    common::*,
    environment::{default_context, rerun},
    heap::{ALLOCATIONS, HELD},
};

const MIB: usize = 1 << 20;

/// Runs `body` in a new process, in which `BLOBMATH_CACHE_MIB` is `cap`.
fn alone(cap: &str, body: impl FnOnce() -> Result<()>) {
    match env::var_os("ALONE") {
        Some(_) => body().unwrap(),
        None => {
            let test = thread::current();
            rerun(
                &[("ALONE", "1"), ("BLOBMATH_CACHE_MIB", cap)],
                &["--exact", test.name().unwrap()],
            );
        }
    }
}

fn context() -> Result<Context> {
    Context::builder(Device::cpu()).threads(1).build()
}

fn cached(context: &mut Context) -> usize {
    context.run(current::stats).unwrap().bytes_cached as usize
}

/// Holds `count` buffers of `bytes` at once, and returns how many of them were new.
fn use_buffers(count: usize, bytes: usize) -> Result<u64> {
    let before = current::stats()?.allocations;
    drop((0..count).map(|_| Blob::zeros([bytes], U8)).collect::<Result<Vec<_>>>()?);
    Ok(current::stats()?.allocations - before)
}

#[test]
fn all_contexts_together_cache_512_mib_by_default() {
    alone("", || {
        let mut contexts = (0..8).map(|_| context()).collect::<Result<Vec<_>>>()?;
        thread::scope(|scope| {
            for context in &mut contexts {
                let sizes = (0..40).map(|step| (2e6 * 1.13f64.powi(step)) as usize);
                scope
                    .spawn(|| context.run(|| sizes.for_each(|it| _ = use_buffers(1, it).unwrap())));
            }
        });
        let total: usize = contexts.iter_mut().map(cached).sum();
        assert!((1..=512 * MIB).contains(&total) && HELD.load(Relaxed) < 520 * MIB, "{total}");
        Ok(())
    });
}

#[test]
fn an_optimiser_keeps_the_buffers_of_its_step_beyond_the_default_cap() {
    alone("", || {
        let (mut context, mut weights) = (context()?, Blob::full([], 1.0f32)?);
        let mut sgd = optim::Optimizer::sgd(&weights, 0.0)?;
        let mut allocations_of_step = || {
            current::reset_stats()?;
            sgd.step(&mut weights, |w| {
                w.expr() * Expr::from(0).cast(F32).broadcast([150 * MIB]).cumsum(0).index(0, 1)
            })?;
            current::stats().map(|it| it.allocations)
        };
        let counts = context.run(|| [(); 3].map(|()| allocations_of_step().unwrap()));
        assert!(counts[2] == 0 && cached(&mut context) > 512 * MIB, "{counts:?}");
        drop(sgd);
        assert!(cached(&mut context) <= 512 * MIB);
        Ok(())
    });
}

#[test]
fn the_cap_follows_the_environment() {
    alone("0", || {
        assert_eq!([use_buffers(3, 100)?, use_buffers(3, 100)?], [3, 3]);
        let shown = default_context(&[("BLOBMATH_CACHE_MIB", "1G")]);
        assert!(shown.contains("BLOBMATH_CACHE_MIB is \"1G\""), "{shown}");
        Ok(())
    });
}

#[test]
fn an_idle_context_yields_to_a_busy_one() {
    alone("64", || {
        let (mut idle, mut busy) = (context()?, context()?);
        idle.run(|| use_buffers(64, MIB))?;
        assert_eq!(cached(&mut idle), 64 * MIB);
        assert_eq!(busy.run(|| [(); 2].map(|()| use_buffers(60, MIB).unwrap())), [60, 0]);
        assert_eq!(cached(&mut idle), 4 * MIB);
        Ok(())
    });
}

#[test]
fn a_context_stays_warm_beside_one_with_ever_new_shapes() {
    alone("64", || {
        let [mut large, mut small, mut changing] = [context()?, context()?, context()?];
        small.run(|| use_buffers(4, MIB / 4))?;
        for round in 0..100 {
            assert_eq!(large.run(|| use_buffers(8, 4 * MIB))?, if round == 0 { 8 } else { 0 });
            changing.run(|| use_buffers(1, MIB + round % 20 * MIB / 2))?;
        }
        assert_eq!(small.run(|| use_buffers(4, MIB / 4))?, 0);
        Ok(())
    });
}

#[test]
fn the_contexts_of_a_gpu_share_one_cap_for_host_buffers() {
    alone("16", || {
        on_gpus(|device| {
            let mut contexts = [(); 3].map(|()| Context::new(device.clone()).unwrap());
            for context in &mut contexts {
                let on_host = || Blob::from_vec([0], Vec::<u8>::new())?.resize([10 * MIB]);
                context.run(on_host).unwrap();
            }
            assert_eq!(contexts.each_mut().map(cached), [0, 0, 10 * MIB]);
        });
        Ok(())
    });
}

/// Evaluates a graph whose nodes, lists and plan take some megabytes. Returns its heap allocations.
fn long_graph(steps: usize) -> Result<u64> {
    let (x, before) = (Blob::full([2], 1f32)?, ALLOCATIONS.get());
    let sum = (0..steps).fold(x.expr(), |sum, _| sum + &x).sum(..).item()?;
    assert_eq!(sum, 2.0 * (1 + steps) as f64);
    Ok(ALLOCATIONS.get() - before)
}

#[test]
fn all_threads_together_keep_128_mib_of_plans_and_lists() {
    const THREADS: usize = 24;
    alone("", || {
        let (ready, done) = (Barrier::new(2), Barrier::new(THREADS + 1));
        let (held, warm) = thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| {
                    let outcome = long_graph(20_000);
                    ready.wait();
                    done.wait();
                    outcome.unwrap();
                });
                ready.wait();
            }
            let outcome = (HELD.load(Relaxed), [(); 3].map(|()| long_graph(2000)));
            done.wait();
            outcome
        });
        assert!((100 * MIB..(128 + 2 * THREADS) * MIB).contains(&held), "{held}");
        // The idle threads have not starved this one.
        assert_eq!(*warm[2].as_ref().unwrap(), 0);
        Ok(())
    });
}

#[test]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn a_dropped_context_returns_its_memory_to_the_system() {
    use crate::heap::status_bytes;
    alone("", || {
        // After freeing this block, glibc serves smaller ones from its heap and no longer unmaps them.
        drop(std::hint::black_box(vec![1u8; 4 * MIB]));
        context()?.run(|| long_graph(100).and(Blob::full([MIB], 1f32)))?;
        let mut pins = Vec::new();
        // First with buffers alone, and then also with large plans and lists.
        for steps in [10, 10_000] {
            let (before, mut used) = (status_bytes("RssAnon"), context()?);
            let outliving = used.run(|| {
                let mut blobs = Vec::new();
                for size in 0..200 {
                    blobs.push(Blob::full([(1 + size % 8) << 16], 1f32)?);
                    // Small allocations that stay keep the heap from shrinking at its end.
                    pins.push(vec![1u8; 5000]);
                }
                (1..4).try_for_each(|graph| long_graph(graph * steps).map(drop))?;
                Ok::<_, Error>(blobs.split_off(150))
            })?;
            let full = status_bytes("RssAnon");
            drop(used);
            drop(outliving);
            let after = status_bytes("RssAnon");
            println!("resident: {before}, then {full}, then {after}");
            assert!(full > before + 200 * MIB && after < before + 20 * MIB);
        }
        Ok(())
    });
}
