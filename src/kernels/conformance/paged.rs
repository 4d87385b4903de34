//! Conformance cases for paged attention over a key-value cache.

use crate::{
    base::DType,
    expr::{Expr, assign},
    harness::{Harness, Match, Values},
    nn::KvCache,
};

pub fn check(harness: &mut Harness) {
    for (case, dtype) in
        [DType::F32, DType::F16, DType::I8].into_iter().cycle().take(12).enumerate()
    {
        let [heads, key_heads] = harness.dice.pick(&[[1, 1], [2, 2], [4, 2], [3, 1], [7, 1]]);
        let (width, window) =
            ([16, 5, 80, 2][case % 4], [None, None, Some(3), Some(21), None][case % 5]);
        let long = if case == 0 { 300 } else { harness.dice.pick(&[1, 16, 40]) };
        // The number of new tokens for each of two sequences, in each of two steps.
        let steps = [[long, 3], [1, 19]];
        let tokens = steps.as_flattened().iter().sum::<usize>();
        let [q, k, v] = [heads, key_heads, key_heads]
            .map(|heads| harness.input([tokens, heads, width], DType::F32, Values::Moderate));
        let y = harness.output([tokens, heads, width], DType::F32, Values::SMALL);
        harness.case(
            format_args!("a cache of {dtype}, window {window:?}"),
            Match::Close,
            [&q, &k, &v],
            [&y],
            |inputs, [y]| {
                let (mut cache, mut start) = (KvCache::new(1, [key_heads, width], dtype, 512)?, 0);
                let (mut first, mut second) = (cache.sequence(&[]), cache.sequence(&[]));
                for counts in steps {
                    let (ids, rows) =
                        (counts.map(|count| vec![0; count]), start..start + counts[0] + counts[1]);
                    let [result] = cache.step(
                        &mut [(&mut first, &ids[0]), (&mut second, &ids[1])],
                        |step| {
                            let [q, k, v] =
                                inputs.each_ref().map(|it| Expr::from(it).slice(0, rows.clone()));
                            Ok([step.attend(q / 16, k, v, window)])
                        },
                    )?;
                    start = rows.end;
                    assign(&mut y.reborrow().slice(0, rows)?, result)?;
                }
                Ok(())
            },
        );
    }
}
