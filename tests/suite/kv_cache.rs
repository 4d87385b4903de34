//! `nn::KvCache`. The conformance cases check each kernel table's kernels against their decomposition.

use blobmath::{DType::*, nn::*, *};

use crate::common::*;

const WIDTH: usize = 20;

/// One layer of attention, with six heads on two key heads. Its inputs depend on the token and on the position.
struct Layer {
    table: Blob,
    rotary: Rotary,
    window: Option<usize>,
}

impl Layer {
    fn new(window: Option<usize>) -> Result<Layer> {
        Ok(Layer {
            table: noise([50, 10, WIDTH], F32),
            rotary: Rotary::new(WIDTH, 100.0, Pairs::Halves)?,
            window,
        })
    }

    fn step(&self, cache: &mut KvCache, batch: &mut [(&mut KvSequence, &[u32])]) -> Result<Blob> {
        let [y] = cache.step(batch, |step| {
            let [q, k, v] = self.table.take(0, step.tokens()).split(1, [6, 2, 2]);
            let [q, k] = [q, k].map(|it| step.rotate(&self.rotary, it));
            Ok([step.attend(q, k, v, self.window)])
        })?;
        Ok(y)
    }

    /// The whole text in one step of a new cache.
    fn alone(&self, dtype: DType, ids: &[u32]) -> Result<Blob> {
        let mut cache = KvCache::new(1, [2, WIDTH], dtype, ids.len())?;
        let mut sequence = cache.sequence(&[]);
        self.step(&mut cache, &mut [(&mut sequence, ids)])
    }

    fn without_cache(&self, ids: &[u32]) -> Result<Blob> {
        let [q, k, v] = self.table.take(0, ids).swap_axes(0, 1).split(0, [6, 2, 2]);
        let positions = range(0, ids.len() as i64, 1, 1);
        let is_near =
            (positions.clone().unsqueeze(1) - positions).lt(self.window.unwrap_or(ids.len()));
        let [q, k] = [q, k].map(|it| self.rotary.forward(it, 0));
        q.attention(k, v, Attend::new().causal().mask(is_near)).swap_axes(0, 1).eval()
    }
}

fn text(seed: u32, len: u32) -> Vec<u32> {
    (0..len).map(|at| (seed + at * (at + seed) / 3) % 50).collect()
}

#[test]
fn it_is_causal_attention_but_for_the_rounding_of_its_dtype() {
    on_every_device(|| {
        for window in [None, Some(1), Some(4), Some(33)] {
            let (layer, ids) = (Layer::new(window)?, text(1, 70));
            let exact = layer.without_cache(&ids)?;
            for (dtype, most) in [(F32, 2e-6), (F16, 1e-3), (I8, 1e-2)] {
                let error = ((&layer.alone(dtype, &ids)? - &exact).norm(.., 2) / exact.norm(.., 2))
                    .item()?;
                assert!(error < most, "{dtype}, {window:?}: {error}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_token_has_the_same_bits_in_any_batch_and_however_its_text_is_cut() {
    for (dtype, window, threads) in
        [(F32, None, 1), (F16, None, 3), (I8, None, 2), (F16, Some(2), 1), (I8, Some(37), 3)]
    {
        on(&Device::cpu(), threads, || {
            let (layer, texts) = (Layer::new(window)?, [text(1, 150), text(2, 90), text(3, 41)]);
            let alone = texts.each_ref().map(|ids| layer.alone(dtype, ids).unwrap());
            let mut cache = KvCache::new(1, [2, WIDTH], dtype, 400)?;
            let mut sequences = [(); 3].map(|()| cache.sequence(&[]));
            for turn in 0.. {
                let ranges = Vec::from_iter((0..3).map(|at| {
                    let start = sequences[at].tokens().len();
                    start..texts[at].len().min(start + [1, 1, 2, 7, 35][(turn + 2 * at) % 5])
                }));
                let batch = sequences
                    .iter_mut()
                    .enumerate()
                    .map(|(at, it)| (it, &texts[at][ranges[at].clone()]));
                let mut batch = Vec::from_iter(batch.filter(|(_, ids)| !ids.is_empty()));
                if batch.is_empty() {
                    break;
                }
                let expected =
                    alone.iter().zip(ranges).map(|(rows, range)| rows.expr().slice(0, range));
                assert!(
                    bits(layer.step(&mut cache, &mut batch)?) == bits(concat(0, expected).eval()?),
                    "{dtype} {turn}"
                );
            }
            Ok(())
        });
    }
}

#[test]
fn texts_share_their_common_pages_also_after_one_has_ended() -> Result<()> {
    let (layer, mut cache) = (Layer::new(None)?, KvCache::new(1, [2, WIDTH], F16, 128)?);
    let (first, other) = (text(1, 64), [text(1, 40), text(2, 20)].concat());
    let mut sequence = cache.sequence(&first);
    layer.step(&mut cache, &mut [(&mut sequence, &first)])?;
    assert_eq!(
        [&first[..], &first[..49], &first[16..]].map(|it| cache.sequence(it).tokens().len()),
        [48, 48, 0]
    );

    let mut second = cache.sequence(&other);
    let y = layer.step(&mut cache, &mut [(&mut second, &other[32..])])?;
    assert_eq!((bits(y), cache.available()), (bits(layer.alone(F16, &other)?.slice(0, 32..)?), 32));
    drop([sequence, second]);
    assert_eq!((cache.available(), cache.sequence(&first).tokens().len()), (128, 48));

    // The last pages of sequences are evicted first. The lookup above has marked all pages of `first` but the last as
    // recently used.
    let mut third = cache.sequence(&[]);
    layer.step(&mut cache, &mut [(&mut third, &text(3, 80))])?;
    assert_eq!([first, other].map(|it| cache.sequence(&it).tokens().len()), [48, 32]);
    Ok(())
}

#[test]
fn a_clone_and_a_truncated_text_do_not_disturb_those_that_share_their_pages() {
    on_every_device(|| {
        let (layer, mut cache, ids) =
            (Layer::new(None)?, KvCache::new(1, [2, WIDTH], I8, 160)?, text(1, 40));
        let mut first = cache.sequence(&[]);
        layer.step(&mut cache, &mut [(&mut first, &ids)])?;
        let (mut twin, mut short) = (first.clone(), first.clone());
        short.truncate(20);
        for id in [7, 8] {
            let y = layer.step(
                &mut cache,
                &mut [(&mut short, &[id]), (&mut first, &[id + 2]), (&mut twin, &[id + 4])],
            )?;
            for (row, it) in [&short, &first, &twin].into_iter().enumerate() {
                let expected =
                    layer.alone(I8, it.tokens())?.expr().index(0, it.tokens().len() - 1).eval()?;
                assert_close(y.expr().index(0, row).eval()?, values(&expected), 1e-5);
            }
        }
        // A page that is written again no longer stands for its old tokens.
        drop([twin, short]);
        first.truncate(17);
        layer.step(&mut cache, &mut [(&mut first, &[49])])?;
        assert_eq!(cache.sequence(&ids).tokens().len(), 16);
        Ok(())
    });
}

#[test]
fn what_a_token_does_not_see_may_be_nan() {
    on_every_device(|| {
        let (mut layer, mut cache) = (Layer::new(Some(3))?, KvCache::new(1, [2, WIDTH], F16, 16)?);
        assign(&mut layer.table.view_mut().index(0, 0)?, f32::NAN)?;
        for (ids, spoilt) in [(&[0; 16][..], 0..16), (&[1, 2, 0, 3, 4, 5, 6], 2..5)] {
            let mut sequence = cache.sequence(&[]);
            let is_nan = layer
                .step(&mut cache, &mut [(&mut sequence, ids)])?
                .is_nan()
                .any([1, 2])
                .to_vec::<bool>()?;
            assert!(is_nan.into_iter().eq((0..ids.len()).map(|at| spoilt.contains(&at))));
        }
        Ok(())
    });
}

#[test]
fn a_step_writes_its_pools_in_place_and_finds_an_earlier_plan() {
    on(&Device::cpu(), 1, || {
        let (layer, mut cache) = (Layer::new(None)?, KvCache::new(1, [2, WIDTH], F16, 4096)?);
        let mut sequence = cache.sequence(&[]);
        sequence.reserve(4096)?;
        layer.step(&mut cache, &mut [(&mut sequence, &[1])])?;
        current::reset_stats()?;
        (0..40)
            .try_for_each(|id| layer.step(&mut cache, &mut [(&mut sequence, &[id])]).map(drop))?;
        let stats = current::stats()?;
        assert!(stats.plans == 0 && stats.bytes_cached < 50_000, "{stats:?}");
        Ok(())
    });
}

#[test]
fn a_wrong_step_is_named_and_adds_no_token() -> Result<()> {
    use ErrorKind::{Argument, OutOfMemory, Shape};
    let (mut cache, x) = (KvCache::new(2, [2, 4], F16, 16)?, noise([1, 2, 4], F32));
    let mut text = cache.sequence(&[]);
    let mut attend = |ids: &[u32], layers: usize, keys: &Blob, window| {
        cache.step(&mut [(&mut text, ids)], |step| {
            Ok(Vec::from_iter((0..layers).map(|_| step.attend(&x, keys, &x, window))))
        })
    };
    assert_error(attend(&[1], 1, &x, None), Argument, &["2 layers", "only 1"]);
    assert_error(attend(&[1], 3, &x, None), Argument, &["only 2 layers"]);
    assert_error(attend(&[1], 2, &x, Some(0)), Argument, &["window"]);
    assert_error(attend(&[1], 2, &noise([1, 1, 4], F32), None), Shape, &["2 heads of width 4"]);
    assert_error(attend(&[1, 2], 2, &x, None), Shape, &["(2, heads, width)"]);
    assert_error(attend(&[], 2, &x, None), Argument, &["a new token"]);
    assert_error(attend(&[1; 17], 2, &x, None), OutOfMemory, &["full"]);
    attend(&[5], 2, &x, None)?;
    assert_eq!(text.tokens(), [5]);
    let mut other = KvCache::new(2, [2, 4], F16, 16)?;
    assert_error(
        other.step(&mut [(&mut text, &[1])], |step| Ok([step.tokens()])),
        Argument,
        &["another cache"],
    );
    assert_error(KvCache::new(1, [1, 1], BF16, 1), ErrorKind::DType, &["f32, f16 or i8"]);
    assert_error(KvCache::new(0, [1, 1], F16, 1), Argument, &["from 1"]);
    Ok(())
}
