//! The fuzzers' checks, on seeded bytes.

use std::{collections::BTreeMap, env, thread};

use blobmath::*;
use blobmath_tests::calls;
#[cfg(feature = "io")]
use blobmath_tests::parsers;

use crate::common::{register, *};

fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut draws = vec![0f32; len];
    on(&Device::cpu(), 1, || current::seed(seed).and_then(|()| sample_uniform(0, 256, &mut draws)));
    draws.into_iter().map(|draw| draw as u8).collect()
}

/// How often each function failed and succeeded. `ROUNDS` sets another number of sequences.
fn call_at_random(device: &Device, rounds: u64) -> BTreeMap<&'static str, [usize; 2]> {
    let mut outcomes = BTreeMap::<_, [usize; 2]>::new();
    for seed in 0..env::var("ROUNDS").map_or(rounds, |text| text.parse().unwrap()) {
        for (function, is_ok) in calls::check(device, &bytes(seed, 2048)) {
            outcomes.entry(function).or_default()[usize::from(is_ok)] += 1;
        }
    }
    outcomes
}

#[test]
fn random_calls_on_the_cpu_agree_with_reference_or_change_nothing() {
    let outcomes = call_at_random(&Device::cpu(), 250);
    let [refused, done] = [0, 1].map(|side| outcomes.values().map(|it| it[side]).sum::<usize>());
    assert!(outcomes.len() > 60 && done > refused / 2 && refused > done / 10, "{outcomes:#?}");
}

#[test]
fn random_calls_on_the_other_tables_do_too() {
    let others = PRESENT.iter().filter(|it| !["cpu", "reference"].contains(&&*it.to_string()));
    for device in others.chain([&*UNFUSED]) {
        println!("on {device}");
        assert!(call_at_random(device, 40).len() > 50);
    }
}

#[test]
fn random_calls_find_a_table_that_is_slightly_off() {
    struct Off(Box<dyn kernels::Kernels>);
    impl kernels::Kernels for Off {
        fn base(&self) -> Option<&dyn kernels::Kernels> {
            Some(&*self.0)
        }
        fn run(&self, call: kernels::Call) -> Result<()> {
            crate::tables::multiply_badly(&*self.0, call, |_| 1.001)
        }
    }
    let device = register("off", |setup| kernels::open(&Device::cpu(), setup).map(Off)).unwrap();
    let failure =
        thread::scope(|scope| scope.spawn(|| call_at_random(&device, 250)).join()).unwrap_err();
    assert!(failure.downcast_ref::<String>().unwrap().contains(", element "));
}

#[test]
#[cfg(feature = "io")]
fn parsers_survive_mutated_input() {
    for (index, sample) in parsers::samples().iter().enumerate() {
        assert_eq!(parsers::check(sample), 1);
        for edit in bytes(index as u64, 4 * 60).as_chunks::<4>().0 {
            let [kind, high, low, byte] = *edit;
            let (mut mutant, at) =
                (sample.clone(), usize::from(u16::from_be_bytes([high, low])) % sample.len());
            match kind % 5 {
                0 => mutant.truncate(at),
                1 => mutant.insert(at, byte),
                2 => _ = mutant.remove(at),
                3 => mutant[at] = b'0' + byte % 10,
                _ => mutant[at] = byte,
            }
            parsers::check(&mutant);
        }
    }
}
