use std::collections::BTreeMap;

use blobmath::{DType::*, Device, ErrorKind::*, *};
use proptest::{collection::vec, prelude::*, sample::select};

use crate::{common::*, plain::*, properties::for_all};

/// Sums over every choice of the letters `a` to `e`.
fn by_loops(
    terms: &[Vec<usize>],
    operands: &[Plain],
    output: &[usize],
    extents: &[usize],
) -> Plain {
    let used = |letter: usize| if terms.concat().contains(&letter) { extents[letter] } else { 1 };
    let of = |letters: &[usize], all: &[usize]| Vec::from_iter(letters.iter().map(|&it| all[it]));
    let mut result = Plain::new(&of(output, extents), |_| 0.0);
    for choice in indices(&Vec::from_iter((0..extents.len()).map(used))) {
        let position = result.position(&of(output, &choice));
        let factors = terms.iter().zip(operands).map(|(term, it)| it.at(&of(term, &choice)));
        result.values[position] += factors.product::<f64>();
    }
    result
}

#[test]
fn it_equals_the_sum_over_all_letters() {
    let cases = || {
        let letters = Just(Vec::from_iter(0..5usize)).prop_shuffle();
        let extents = vec(select(&[0, 1, 2, 2, 2, 3, 3, 3, 3, 4][..]), 5);
        (vec(vec(0..5usize, 0..4), 1..4), letters, 0..5usize, extents, select(&[F32, F64, I32][..]))
    };
    let check = |count| {
        for_all(count, cases(), |&(ref terms, ref letters, kept, ref extents, dtype)| {
            let output =
                letters.iter().copied().filter(|it| terms.concat().contains(it)).take(kept);
            let (output, mut numbers) =
                (Vec::from_iter(output), (0..).map(|i| f64::from(i * 7 % 5 - 2)));
            let shapes =
                terms.iter().map(|term| Vec::from_iter(term.iter().map(|&it| extents[it])));
            let operands =
                Vec::from_iter(shapes.map(|it| Plain::new(&it, |_| numbers.next().unwrap())));
            let text = |term: &Vec<usize>| {
                String::from_iter(term.iter().map(|&it| char::from(b'a' + it as u8)))
            };
            let text =
                format!("{}->{}", Vec::from_iter(terms.iter().map(text)).join(","), text(&output));
            let blobs = operands.iter().map(|it| blob(&it.shape[..], dtype, it.values.clone()));
            let (got, wanted) = (
                einsum(&text, blobs).eval().unwrap(),
                by_loops(terms, &operands, &output, extents),
            );
            assert_eq!(
                (got.dtype(), &got.shape()[..], values(&got)),
                (dtype, &wanted.shape[..], wanted.values)
            );
        });
        Ok(())
    };
    on(&Device::cpu(), 2, || check(400));
    on_gpus(|gpu| on(gpu, 1, || check(30)));
}

#[test]
fn other_spellings_mean_the_same() -> Result<()> {
    let (a, b) = (noise([4, 2, 3], F64), noise([1, 3, 5], F64));
    let product = bits(a.matmul(&b).eval()?);
    for text in [
        "bij,bjk->bik",
        " b i j ,\tbjk\u{a0}-> bik\r\n",
        "...ij,...jk",
        "...Zj,...ja",
        "...ij,...jk->...ik",
    ] {
        assert_eq!(bits(einsum(text, [&a, &b]).eval()?), product, "{text:?}");
    }
    assert_expr(einsum("ii", [&blob([2, 2], I32, 1..=4)]), [5]);
    assert_expr(einsum("ba", [&m(I32)]), [1, 4, 2, 5, 3, 6]);
    Ok(())
}

#[test]
fn a_chain_is_products_in_the_cheap_order() -> Result<()> {
    let (square, vector) = (noise([64, 64], F32), noise([64], F32));
    Context::builder(Device::cpu()).profile(true).build()?.run(|| {
        einsum("ab,bc,c->a", [&square, &square, &vector]).eval()?;
        let (table, mut calls) = (current::stats()?.to_string(), BTreeMap::new());
        for words in table
            .lines()
            .filter(|it| it.starts_with("eval"))
            .map(|it| Vec::from_iter(it.split_whitespace()))
        {
            calls.insert((words[1], words[9]), words[2]);
        }
        assert_eq!(calls, [(("matmul", "(64,1)"), "2")].into(), "{table}");
        Ok(())
    })
}

#[test]
fn faults_are_named() {
    let x = m(F32);
    for (text, kind, part) in [
        ("ij", Argument, "1 terms, but there are 2 operands"),
        ("ij,ijk", Shape, "operand 1 is (2,3)"),
        ("ij,ji", Shape, "'j' has size 2 in operand 1"),
        ("ij,i1", Argument, "holds '1'"),
        ("ij,ié", Argument, "holds 'é'"),
        ("ij,ij→i", Argument, "holds '→'"),
        ("ij,..j", Argument, "holds '.'"),
        ("ij,ij->i->j", Argument, "holds '-'"),
        ("ij,ij->k", Argument, "'k' must be in an operand"),
        ("ij,ij->ii", Argument, "only once"),
        ("...j,ij->i", Argument, "has no \"...\""),
    ] {
        assert_error(einsum(text, [&x, &x]).eval(), kind, &["einsum: ", part, file!()]);
    }
    assert_error(einsum("ij,kj", [&x, &m(F64)]).eval(), DType, &["einsum: ", "f32 and f64"]);
    assert_error(einsum("", [&x; 65]).eval(), Argument, &["the limit is 64"]);
}
