//! Chains: runs of cheap arithmetic steps, interpreted on a few vectors that stay in the processor's registers.
//!
//! Each of these steps costs less than storing and reloading its result would. A chain also reads all its operands at
//! once, which memory serves faster than one operand after another.
#![allow(unsafe_code)]

use arrayvec::ArrayVec;
use fearless_simd::prelude::*;

use super::stream::{Cursor, PACKET, array};
use crate::{
    backends::cpu::{
        math,
        memory::{pieces, prefetch_bytes},
        simd::{Isa, Native, Real, lanes, vectorize},
    },
    base::DType,
    memory::List,
    table::{Arg, Op, Step},
};

/// One instruction of a chain, which updates the running value `x`. The numbers are the slots of the operands `y` and
/// `z`.
#[derive(Clone, Copy)]
pub enum Link {
    /// `y`
    Load(u16),
    /// Writes `x` to `y`, which ends a chain.
    Store(u16),
    Add(u16),
    Sub(u16),
    /// `y - x`
    SubFrom(u16),
    Mul(u16),
    MulOrZero(u16),
    Div(u16),
    /// `y / x`
    DivInto(u16),
    /// `x + y z`
    AddProduct(u16, u16),
    /// `x s + y z`, for constants `s` and `z`
    Blend {
        s: u16,
        y: u16,
        z: u16,
    },
    Maximum(u16),
    Minimum(u16),
    Square,
    Sqrt,
    Round,
    Relu,
    ReluGrad,
}

use Link::*;

impl Link {
    /// Translates a step into one or two links. Its argument at position `running` is the chain's running value.
    /// Returns `None` if a chain cannot compute the step.
    pub fn of(step: &Step, args: [u16; 4], running: usize) -> Option<[Option<Link>; 2]> {
        if !matches!(step.dtype(), DType::F32 | DType::F64) {
            return None;
        }
        let (partner, others) = (args[running ^ 1], [args[running ^ 2], args[running ^ 3]]);
        let is_constant = |position: usize| matches!(step.args()[position], Arg::Scalar(_));
        let one = |link| Some([Some(link), None]);
        match (step.op(), running) {
            (Op::Add, _) => one(Add(partner)),
            (Op::Mul, _) => one(Mul(partner)),
            (Op::MulOrZero, _) => one(MulOrZero(partner)),
            (Op::Sub, 0) => one(Sub(partner)),
            (Op::Sub, _) => one(SubFrom(partner)),
            (Op::Div, 0) => one(Div(partner)),
            (Op::Div, _) => one(DivInto(partner)),
            (Op::MulAdd, 2) => one(AddProduct(args[0], args[1])),
            (Op::MulAdd, _) => Some([Mul(partner), Add(args[2])].map(Some)),
            (Op::MulAddMul, _)
                if is_constant(running ^ 1)
                    && (is_constant(running ^ 2) || is_constant(running ^ 3)) =>
            {
                let [y, z] = if is_constant(running ^ 3) { others } else { [others[1], others[0]] };
                one(Blend { s: partner, y, z })
            }
            (Op::MulAddMul, _) => Some([Mul(partner), AddProduct(others[0], others[1])].map(Some)),
            // For 0 and -0, `Maximum` and `Minimum` give their second argument, so the arguments cannot be swapped.
            (Op::Maximum, 0) => one(Maximum(partner)),
            (Op::Minimum, 0) => one(Minimum(partner)),
            (Op::Clamp, 0) => Some([Maximum(args[1]), Minimum(args[2])].map(Some)),
            (Op::Round, _) => one(Round),
            (Op::Square, _) => one(Square),
            (Op::Sqrt, _) => one(Sqrt),
            (Op::Relu, _) => one(Relu),
            (Op::ReluGrad, _) => one(ReluGrad),
            _ => None,
        }
    }

    /// The slots that the link uses, in the order in which `follow` takes them, and their count. Later entries are unused.
    fn slots(self) -> ([u16; 3], usize) {
        match self {
            Load(y) | Store(y) | Add(y) | Sub(y) | SubFrom(y) | Mul(y) | Div(y) | DivInto(y) => {
                ([y; 3], 1)
            }
            MulOrZero(y) | Maximum(y) | Minimum(y) => ([y; 3], 1),
            AddProduct(y, z) => ([y, z, z], 2),
            Blend { s, y, z } => ([s, z, y], 3),
            Square | Sqrt | Round | Relu | ReluGrad => ([0; 3], 0),
        }
    }
}

/// The number of vectors that go through the links together. This leaves four registers free on the SIMD levels that
/// have only 16.
pub const VECTORS: usize = 12;
const BAND: usize = 6;
const AHEAD_BYTES: usize = 3072;

/// Runs several chains in one loop, so that the arithmetic of one chain overlaps the loads of the next.
///
/// # Safety
///
/// As for [`Stream::new`](super::stream::Stream::new), where the cursors that the links store to count as results, and
/// the others as arguments. All must have lanes of `width` bytes, the size of `f32` or `f64`.
pub unsafe fn run(isa: Isa, links: &[Link], width: u8, cursors: &[Cursor], extent: [usize; 2]) {
    // SAFETY: the caller vouches for the cursors.
    unsafe {
        match width {
            4 => run_on::<f32>(isa, links, cursors, extent),
            _ => run_on::<f64>(isa, links, cursors, extent),
        }
    }
}

/// # Safety
///
/// As for [`run`], with lanes of `T`.
unsafe fn run_on<T: Real>(
    isa: Isa,
    links: &[Link],
    cursors: &[Cursor],
    [rows, packets]: [usize; 2],
) {
    // The operands are looked up once here, since each link would otherwise wait for a series of dependent loads.
    let (mut operands, mut cold) =
        (List::with_capacity(3 * links.len()), ArrayVec::<usize, 6>::new());
    for (slots, count) in links.iter().map(|link| link.slots()) {
        for &slot in &slots[..count] {
            let cursor = &cursors[usize::from(slot)];
            let is_known =
                |&at: &usize| operands.get(at).is_some_and(|it: &Operand| it.start == cursor.start);
            if cursor.is_cold && !cold.iter().any(is_known) {
                _ = cold.try_push(operands.len());
            }
            operands.push(Operand {
                start: cursor.start,
                row_step: cursor.row_step,
                repeats: cursor.packet_step == 0,
            });
        }
    }
    let operands = &mut operands[..];
    let advance = |operands: &mut [Operand], rows: isize| {
        for operand in operands {
            operand.start = operand.start.wrapping_offset(rows * operand.row_step);
        }
    };
    vectorize!(isa, simd => for height in pieces(rows, BAND).map(|band| band.len() as isize) {
        let (lanes, len) = (lanes::<_, T>(simd), packets * PACKET);
        let long = len - len % (VECTORS * lanes);
        let middling = len - (len - long) % (4 * lanes);
        // Runs the links over the lanes `$columns` of `$rows` rows, `$vectors` vectors per row at a time. The first row
        // is `$row`, counted from the operands' current row.
        macro_rules! cover {
            ($row:expr, $columns:expr, $rows:literal, $vectors:expr) => {{
                let (mut at, end) = ($columns.start, $columns.end);
                while at < end {
                    // The processor does not speculate far enough through the interpreter, so without a prefetch it
                    // would stall on each load.
                    for operand in cold.iter().map(|&index| &operands[index]).filter(|_| $rows == 1) {
                        let next = operand.start.wrapping_offset($row * operand.row_step).wrapping_add(at * size_of::<T>() + AHEAD_BYTES);
                        prefetch_bytes(next, $vectors * lanes * size_of::<T>());
                    }
                    // SAFETY: these rows lie within the band, and the vectors lie within the rows.
                    unsafe { follow::<_, T, { $rows * $vectors }, $vectors>(simd, links, operands, $row, at) };
                    at += $vectors * lanes;
                }
            }};
        }
        if long == 0 {
            advance(operands, height);
        } else {
            for _ in 0..height {
                cover!(0, 0..long, 1, VECTORS);
                advance(operands, 1);
            }
        }
        // The short tails of several rows are processed together. Vectors of four lanes or fewer always come in groups
        // of four, so they need no single-vector pass.
        let is_whole = height == BAND as isize;
        for row in -height..0 {
            match is_whole {
                true if row % 3 == 0 => cover!(row, long..middling, 3, 4),
                true => {}
                false => cover!(row, long..middling, 1, 4),
            }
            match is_whole {
                _ if 4 * lanes <= PACKET => {}
                true if row == -height => cover!(row, middling..len, 6, 1),
                true => {}
                false => cover!(row, middling..len, 1, 1),
            }
        }
    });
}

/// The current row of an operand that a link reads or writes.
#[derive(Clone, Copy)]
struct Operand {
    start: *mut u8,
    row_step: isize,
    /// Whether the row is one value broadcast to all lanes.
    repeats: bool,
}

/// # Safety
///
/// As for [`run`], for `N` vectors of `T`, `WIDTH` to a row, starting at lane `at` of `row`. `operands` must have one
/// entry for each slot that the links use, in order.
#[inline(always)]
unsafe fn follow<S: Simd, T: Real, const N: usize, const WIDTH: usize>(
    simd: S,
    links: &[Link],
    operands: &[Operand],
    row: isize,
    at: usize,
) {
    // Vectors are read and written through raw pointers, since each slice would add a null check.
    const { assert!(size_of::<Native<S, T>>() == Native::<S, T>::LEN * size_of::<T>()) };
    let mut values = [Native::<S, T>::splat(simd, T::default()); N];

    let row_of = |cursor: Operand, vector: usize| {
        let first = cursor.start.wrapping_offset(row * cursor.row_step);
        first.wrapping_offset((vector / WIDTH) as isize * cursor.row_step).cast::<T>()
    };
    let place_of = |cursor, vector| {
        row_of(cursor, vector).wrapping_add(at).cast::<Native<S, T>>().wrapping_add(vector % WIDTH)
    };

    let mut operands = operands.iter();
    let mut next = || *operands.next().expect("each slot has an operand");

    // Updates every vector `x` of the running value. It generates one loop for broadcast operands and one for the
    // others.
    macro_rules! each {
        ($x:ident $(, $operand:ident)* => $value:expr) => { each!(@bind [$($operand)*] [] $x => $value) };
        (@bind [$next:ident $($later:ident)*] [$($bound:tt)*] $x:ident => $value:expr) => {{
            let cursor = next();
            if cursor.repeats {
                each!(@bind [$($later)*] [$($bound)* $next = |vector| {
                    // SAFETY: the caller vouches for the first lane of each row.
                    SimdBase::splat(simd, unsafe { *row_of(cursor, vector) })
                };] $x => $value)
            } else {
                each!(@bind [$($later)*] [$($bound)* $next = |vector| {
                    // SAFETY: the caller vouches for these vectors.
                    unsafe { place_of(cursor, vector).read_unaligned() }
                };] $x => $value)
            }
        }};
        (@bind [] [$($operand:ident = |$vector:pat_param| $load:expr;)*] $x:ident => $value:expr) => {
            values = array(#[inline(always)] |index| {
                $(let $operand: Native<S, T> = { let $vector = index; $load };)*
                let $x = values[index];
                $value
            })
        };
    }

    for link in links {
        match link {
            Load(_) => each!(_x, y => y),
            Store(_) => {
                let cursor = next();
                for (vector, value) in values.into_iter().enumerate() {
                    // SAFETY: the caller vouches for these vectors, which have no other user.
                    unsafe { place_of(cursor, vector).write_unaligned(value) }
                }
            }
            Add(_) => each!(x, y => x + y),
            Sub(_) => each!(x, y => x - y),
            SubFrom(_) => each!(x, y => y - x),
            Mul(_) => each!(x, y => x * y),
            MulOrZero(_) => each!(x, y => math::mul_or_zero(x, y)),
            Div(_) => each!(x, y => x / y),
            DivInto(_) => each!(x, y => y / x),
            AddProduct(..) => each!(x, y, z => x + y * z),
            Blend { .. } => {
                // SAFETY: the caller vouches for the constants.
                let [s, z] =
                    [next(), next()].map(|constant| unsafe { *constant.start.cast::<T>() });
                each!(x, y => x * s + y * z)
            }
            Maximum(_) => each!(x, y => math::maximum(x, y)),
            Minimum(_) => each!(x, y => math::minimum(x, y)),
            Round => each!(x => x.round_ties_even()),
            Square => each!(x => x * x),
            Sqrt => each!(x => x.sqrt()),
            Relu => each!(x => math::relu(x)),
            ReluGrad => each!(x => math::relu_grad(x)),
        }
    }
}
