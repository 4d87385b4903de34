//! The rules of dtypes and of scalars.

use blobmath::{DType::*, ErrorKind::*, *};

use crate::common::*;

#[test]
fn names_parse_and_print() {
    for dtype in all_dtypes() {
        assert_eq!(dtype.to_string().parse::<blobmath::DType>().unwrap(), dtype);
    }
    let parse = str::parse::<blobmath::DType>;
    let foreign =
        ["float32", "torch.bfloat16", "np.uint8", " Double\r\n", "torch.long", "torch.float"];
    assert_eq!(foreign.map(|name| parse(name).unwrap()), [F32, BF16, U8, F64, I64, F32]);
    assert_error(parse("complex64"), Argument, &["complex64", "bf16"]);
    assert_error(parse("float"), Argument, &["float32", "float64"]);
}

#[test]
fn dtypes_never_mix_silently() {
    on_every_device(|| {
        let c = &mut m(F32);
        assert_refused(c, |c| add(m(F32), m(F64), c), DType, &["add", "f64", "f32", "cast"]);
        assert_refused(c, |c| copy(m(F16), c), DType, &["copy", "cast"]);
        assert_refused(c, |c| assign(c, &m(F32) * &m(I32)), DType, &["mul", "i32", "cast"]);
        assert_refused(c, |c| assign(c, m(F32).expr().gt(1)), DType, &["bool", "cast"]);
        assert_refused(c, |c| mv_add_row(1, 1, [1.0; 3], c), DType, &["cast"]);
        assign(c, m(I32).expr().cast(F32) / 2)?;
        assert_values(c, [0.5, 1.0, 1.5, 2.0, 2.5, 3.0]);
        Ok(())
    });
}

#[test]
fn scalars_take_the_compute_type_of_their_operand() {
    on_every_device(|| {
        assert_expr(&filled([], F32, 1) * 0.1, [0.1f32]);
        assert_expr(&filled([], F16, 0.5) * 1e5, [f16::from_f32(5e4)]);
        assert_expr(&filled([], U8, 7) * 2.0, [14]);
        assert_eq!(
            (&Blob::full([], 1i64)? + (1i64 << 60)).eval()?.as_slice::<i64>()?,
            [(1 << 60) + 1]
        );
        let bytes = &mut m(U8);
        for scalar in [0.5, 256.0, -1.0, NAN] {
            assert_refused(bytes, |b| scale(scalar, b), Argument, &["scale", "u8"]);
            assert_refused(bytes, |b| update(b, |b| b + scalar), Argument, &["u8"]);
        }
        Ok(())
    });
}

#[test]
fn scalars_alone_take_the_dtype_of_their_use() {
    on_every_device(|| {
        let (mask, mut halves) = (blob([2], Bool, [1, 0]), Blob::zeros([2], F16)?);
        let picked = || mask.expr().select(1.0, 0.0);
        assign(&mut halves, picked())?;
        assert_values(&halves, [1, 0]);
        let alone = [picked() * &halves, picked(), mask.expr().select(1, 2), true.into()];
        assert_eq!(alone.map(|value| value.eval().unwrap().dtype()), [F16, F64, I64, Bool]);
        Ok(())
    });
}

#[test]
fn some_functions_need_floats_and_bools_have_no_arithmetic() {
    on_every_device(|| {
        let (x, flags) = (m(I32), m(Bool));
        let floats_only = [Expr::sqrt, Expr::exp, Expr::sin, Expr::gelu, Expr::atan];
        for function in floats_only {
            assert_error(function(x.expr()).eval(), DType, &["i32", "float"]);
        }
        assert_error(x.expr().softmax(0).eval(), DType, &["softmax"]);
        assert_error((&flags + &flags).eval(), DType, &["add", "bool"]);
        assert_error((-&flags).eval(), DType, &["neg", "bool"]);
        assert_error((m(F32).expr() & 1).eval(), DType, &["and", "integer"]);
        assert_error(x.expr().select(1, 2).eval(), DType, &["condition"]);
        assert_expr(!x.expr().gt(4) & x.expr().ne(2) | x.expr().eq(6), [1, 0, 1, 1, 0, 1]);
        Ok(())
    });
}

#[test]
fn integers_wrap_and_divide_towards_zero() {
    on_every_device(|| {
        assert_expr((&blob([2], U8, [200, 3]) + 100) / 2, [22, 51]);
        assert_expr(&blob([3], I8, [-7, 7, -128]) / &blob([3], I8, [2, 0, -1]), [-3, 0, -128]);
        assert_expr(-&blob([1], U32, [1]), [u32::MAX]);
        let ends = [i64::MIN, i64::MAX];
        assert_eq!((ends.as_view() / -1).eval()?.as_slice::<i64>()?, [i64::MIN, -i64::MAX]);
        assert_eq!((ends.as_view() + 1).eval()?.as_slice::<i64>()?, [i64::MIN + 1, i64::MIN]);
        Ok(())
    });
}

#[test]
fn floats_cast_to_integers_as_rust_does() {
    for_floats(|dtype| {
        let x = blob([6], dtype, [NAN, INF, -INF, -1.9, 1.9, 300.0]);
        assert_expr(x.expr().cast(U8), [0, 255, 0, 0, 1, 255]);
        assert_expr(x.expr().cast(I32), [0, i32::MAX, i32::MIN, -1, 1, 300]);
        assert_eq!(x.expr().cast(U64).eval()?.as_slice::<u64>()?, [0, u64::MAX, 0, 0, 1, 300]);
        Ok(())
    });
}

#[test]
fn sixteen_bit_floats_round_once_and_to_even() {
    on_every_device(|| {
        assert_expr(blob([2], F32, [2049, 2051]).expr().cast(F16), [2048, 2052]);
        // Rounding to f32 first would make these ties.
        assert_expr(filled([], F64, 2049.0 + 1e-9).expr().cast(F16), [2050]);
        assert_expr(filled([], I64, (257 << 22) + 1).expr().cast(BF16), [258 << 22]);
        let x = filled([1, 1], BF16, 256);
        assert_expr(&x + 1 + 1, [258]);
        assert_expr((&x + 1).cast(BF16) + 1, [256]);
        assert_expr((&x + 1).reduce_all(Reducer::Sum) + 1, [258]);
        assert_expr(dot(&x + 1, filled([1, 1], BF16, 1)) - 256, [0]);
        Ok(())
    });
}
