//! Conformance cases for matrix products with 16-bit and quantised weights.

use crate::{
    base::{DType, Encoding, Shape},
    expr::{assign, dot, update},
    harness::{BORDERS, Harness, Match, Values},
    quantized::Quantized,
};

pub fn check(harness: &mut Harness) {
    for _ in 0..120 {
        let size = [&[1, 1, 2, 3, 4, 5, 13, 50][..], &BORDERS[..23], &BORDERS]
            .map(|it| harness.dice.pick(it));
        mixed(harness, size);
    }
    for encoding in Encoding::ALL {
        let unit = encoding.block_len();
        let batches = [&[][..], &[5], &[67], &[1], &[2], &[3], &[4], &[2, 7]];
        // The encodings after `I8` share their row loops with the earlier encodings, so they need fewer batch shapes.
        for batch in &batches[..if encoding as u8 <= Encoding::I8 as u8 { 8 } else { 3 }] {
            let rows = harness.dice.pick(&[1, 15, 16, 17, 40, 70]);
            let depth = harness.dice.pick(&[1usize, 33, 290, 600]).next_multiple_of(unit);
            quantized(harness, encoding, batch, [rows, depth]);
        }
    }
    for encoding in [Encoding::F32, Encoding::F16, Encoding::BF16, Encoding::Q8_0] {
        many_rows(harness, encoding);
    }
}

fn mixed(harness: &mut Harness, [m, n, k]: [usize; 3]) {
    use DType::*;
    let [left, right] =
        harness.dice.pick(&[[F32, F16], [F32, BF16], [F32, BF16], [BF16, F32], [F16, BF16]]);
    let (a, mut b) =
        (harness.input([m, k], left, Values::SMALL), harness.input([n, k], right, Values::SMALL));
    b.blob.keep_packed(harness.dice.below(2) == 0);
    let (c, adds) = (harness.output([m, n], F32, Values::SMALL), harness.dice.below(2) == 0);
    harness.case("a product of two dtypes", Match::Exact, [&a, &b], [&c], |[a, b], [c]| {
        let product = dot(a.cast(F32), b.cast(F32).t());
        update(c, |c| if adds { c + product } else { product.relu() })
    });
}

/// With more than 72 rows, a GPU may round the input and the weights to bf16. So both hold only -127, 0 and 127, which
/// are exact in bf16 and in int8.
fn many_rows(harness: &mut Harness, encoding: Encoding) {
    let (signs, depth) = (Values::Whole(-1, 2), 67usize.next_multiple_of(encoding.block_len()));
    let [x, weights] =
        [&[3, 27, depth][..], &[37, depth]].map(|it| harness.input(it, DType::F32, signs));
    let (y, has_tail) =
        (harness.output([3, 27, 37], DType::F32, Values::SMALL), harness.dice.below(2) == 0);
    harness.case(
        format_args!("many rows by {encoding}"),
        Match::Exact,
        [&x, &weights],
        [&y],
        |[x, weights], [y]| {
            let matrix = Quantized::new((weights * 127).eval()?, encoding)?;
            let product = matrix.linear(x * 127);
            assign(y, if has_tail { product.relu() } else { product })
        },
    );
}

fn quantized(
    harness: &mut Harness,
    encoding: Encoding,
    batch: &[usize],
    size @ [rows, depth]: [usize; 2],
) {
    let bytes = any_blocks(harness, encoding, size);
    let matrix = || Quantized::from_bytes(size, encoding, &bytes);
    let shape = |last: usize| Shape::of(batch.iter().copied().chain([last]));
    let (x, bias) = (
        harness.input(shape(depth), DType::F32, Values::Moderate),
        harness.input([rows], DType::F32, Values::SMALL),
    );
    let dtype = harness.dice.pick(&[DType::F32, DType::F32, DType::BF16]);
    let (y, has_tail) =
        (harness.output(shape(rows), dtype, Values::SMALL), harness.dice.below(3) > 0);
    // For `I8`, a kernel table may round `x` however it likes, so the results cannot be compared.
    if encoding != Encoding::I8 {
        harness.case(
            format_args!("linear by {encoding}"),
            Match::Close,
            [&x, &bias],
            [&y],
            |[x, bias], [y]| {
                let matrix = matrix()?;
                let product = matrix.linear(x);
                update(y, |y| {
                    if has_tail { (product + bias).maximum(y.cast(DType::F32)) } else { product }
                        .cast(dtype)
                })
            },
        );
    }
    let ids = harness.input(batch, DType::I32, Values::Whole(0, rows as i64));
    let taken = harness.output(shape(depth), DType::F32, Values::SMALL);
    harness.case(
        format_args!("rows of {encoding}"),
        Match::Exact,
        [&ids],
        [&taken],
        |[ids], [taken]| assign(taken, matrix()?.take(ids)),
    );
}

/// Generates encoded weights with random bits, except that the exponents are limited to keep a long sum near 1. The
/// smallest scales are subnormal.
fn any_blocks(harness: &mut Harness, encoding: Encoding, [rows, depth]: [usize; 2]) -> Vec<u8> {
    let row_bytes = encoding.row_bytes(depth);
    let mut bytes = Vec::from_iter((0..rows * row_bytes).map(|_| harness.dice.bits() as u8));
    let scaled_alike = if encoding == Encoding::I8 { row_bytes } else { encoding.block_bytes() };
    for block in bytes.chunks_mut(scaled_alike) {
        // The last byte of a float holds its sign and the high bits of its exponent.
        let [kept, set] = match encoding {
            Encoding::F32 | Encoding::BF16 => [0x80, 0x3b],
            Encoding::F16 => [0x9f, 0],
            Encoding::I8 => [0x01, 0x36],
            Encoding::Q8_0 | Encoding::IQ4_NL => [0x87, 0],
            Encoding::Q4_0 => [0x97, 0],
            Encoding::Q4_1 | Encoding::Q5_0 | Encoding::Q5_1 => [0x8f, 0],
            Encoding::Q2_K | Encoding::Q3_K | Encoding::Q4_K => [0x81, 0],
            Encoding::Q5_K | Encoding::Q6_K | Encoding::IQ4_XS => [0x80, 0],
        };
        let tops = match encoding.blocks() {
            Some(layout) => layout.first_half + 1..layout.first_half + 2 * layout.floats(),
            None if encoding.dtype().size() == 2 => 1..2,
            None => 3..4,
        };
        tops.step_by(2).for_each(|top| block[top] = block[top] & kept | set);
    }
    bytes
}
