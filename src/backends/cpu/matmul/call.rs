//! Runs one matmul call: chooses between `c = a b` and `cᵀ = bᵀ aᵀ`, divides the output's blocks among the threads, and
//! runs the epilogue on each block.

use super::{
    Arithmetic,
    blocking::{DEPTH, Needs, block_size, cost},
    encoded::Encoded,
    gemv,
    integers::Rounded,
    pack::Prepacked,
    product::{BlockProduct, Finish},
    right_operand::RightOperand,
    runs,
    split::Partials,
    tile, tiled,
};
use crate::{
    backends::cpu::{
        Cpu,
        epilogue::{Epilogue, Prefix, Rest},
        memory::{Grid, GridMut, Prefetcher, Purpose, Scratch, convert},
        simd::Real,
        threads::{Block, Tiling},
    },
    base::{DType, Result},
    table::{Arg, Input, Output, Program},
};

/// With up to this many rows, a product is bound by reading its packed weights from memory.
const STREAMING_ROWS: usize = 4;

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub cpu: &'a Cpu,
    pub arithmetic: Arithmetic,
    pub alpha: f64,
    pub beta: f64,
    pub a: &'a Input<'a>,
    pub b: Right<'a>,
    pub shares_b: bool,
    pub epilogue: Option<Program<'a>>,
    /// The epilogue's inputs, with their axes arranged like the output's.
    pub extras: &'a [Input<'a>],
}

/// The right operand as the caller passes it.
#[derive(Clone, Copy)]
pub enum Right<'a> {
    Plain(&'a Input<'a>),
    /// Encoded weights. If they are block-quantised, they come with all rows of `a` quantised to int8.
    Quantized(Encoded<'a>, Option<Rounded<'a>>),
}

/// How a call is computed.
struct Strategy<'a, T> {
    call: &'a Call<'a>,
    k: usize,
    /// Whether the product is computed as `cᵀ = bᵀ aᵀ`.
    flips: bool,
    is_gemv: bool,
    /// Whether the sums are accumulated in the output, rather than in scratch.
    in_place: bool,
    /// Whether `b` is a kept (`keep_packed`) or quantised weight. The bits of an output row must then not depend on the
    /// other rows of the batch.
    is_kept: bool,
    /// All of `b`, if it is already packed.
    packed: Option<RightOperand<'a, T>>,
    partials: Option<Partials>,
}

impl Call<'_> {
    pub fn run<T: Real>(&self, output: &mut Output) -> Result<()> {
        let (cpu, [m, n]) = (self.cpu, Grid::plane(output, 0).size());
        self.arithmetic.reserve()?;
        let mut strategy = Strategy::<T>::choose(self, output);
        let input = |at: usize| strategy.turned(Grid::plane(&self.extras[at], 0));
        let epilogue = Epilogue::new(cpu.isa, self.epilogue, Some(T::DTYPE), input)?;
        let Strategy { k, is_gemv, in_place, .. } = strategy;
        let (size, planes) = (strategy.orient([m, n]), output.len() / (m * n));
        let words = k.div_ceil(self.arithmetic.values_in_word());
        let mut cost = cost::<T>(size[0], output.len() / size[0], words);
        let streams = strategy.packed.is_some() && m <= STREAMING_ROWS;
        if streams {
            cost = cost.max(n.saturating_mul(k) / 2);
        }
        if planes == 1 && !strategy.is_kept && k >= 2 * DEPTH {
            let whole = Block { index: 0, plane: 0, corner: [0, 0], size: [m, n] };
            strategy.partials = Partials::of(cpu, &strategy.product(whole), cost)?;
        }

        let (threads, a) = (cpu.threads_for(cost), Grid::plane(self.a, 0));
        let needs = Needs {
            streams: is_gemv || streams,
            keeps_sums: !in_place || runs::levels(k) > 0,
            is_narrow: self.arithmetic.is_narrow(),
            stages_a: !strategy.flips
                && !strategy.is_kept
                && tiled::needs_staging::<T>(cpu.isa, a, n),
        };
        let block = match strategy.partials {
            Some(_) => [size[0].div_ceil(threads), size[1]],
            None => block_size::<T>(cpu.isa, [size[0], size[1], words], planes, threads, needs),
        };
        let tiling = Tiling::new(output.shape(), strategy.orient(block));
        let block = strategy.orient(tiling.block_size());
        Purpose::Sums.reserve::<T>(if in_place { 0 } else { block[0] * block[1] })?;
        if strategy.partials.is_none() {
            runs::reserve::<T>(is_gemv, block, k)?;
        }
        if strategy.packed.is_some() {
            runs::reserve_for_packed::<T>(block[0], k)?;
        }
        cpu.for_each_block(output, &tiling, cost, &|blocks| {
            let mut rest = epilogue.rest();
            blocks.for_each(|(block, output)| {
                strategy.run_block(block, output, &epilogue, &mut rest)
            });
        });
        Ok(())
    }
}

impl<'a, T: Real> Strategy<'a, T> {
    fn choose(call: &'a Call<'a>, output: &Output) -> Self {
        let [a, c] = [call.a, output].map(|operand| Grid::plane(operand, 0));
        let ([m, n], k) = (c.size(), if call.alpha == 0.0 { 0 } else { a.size()[1] });
        let (plain, packed) = match call.b {
            Right::Plain(b) if b.packed().is_none() => (Some(Grid::plane(b, 0)), None),
            Right::Plain(_) if !call.shares_b || k == 0 => (None, None),
            Right::Plain(b) if call.arithmetic.is_narrow() => {
                (None, Encoded::kept(call.cpu, b, DType::BF16).map(RightOperand::Encoded))
            }
            Right::Plain(b) if b.dtype() == T::DTYPE => {
                (None, Prepacked::of(call.cpu, b).map(RightOperand::Packed))
            }
            Right::Plain(b) => {
                (None, Encoded::kept(call.cpu, b, b.dtype()).map(RightOperand::Encoded))
            }
            Right::Quantized(b, Some(a)) => (None, Some(RightOperand::Blocks(b, a))),
            Right::Quantized(b, None) => (None, Some(RightOperand::Encoded(b))),
        };

        // Vectors run along the output's rows, unless its columns suit them better.
        let is_narrow = n <= 2 * tile::ROWS && m >= 4 * n && a.strides()[0] == 1;
        let has_dense_columns = !c.has_dense_rows() && c.t().has_dense_rows();
        let flips = plain.is_some() && m > 1 && (n == 1 || is_narrow || has_dense_columns);
        let (wide_operand, c) = if flips { (Some(a.t()), c.t()) } else { (plain, c) };
        let is_gemv = c.size()[0] == 1
            && !call.arithmetic.is_narrow()
            && wide_operand.is_some_and(gemv::suits);
        let in_place =
            c.has_rows_of::<T>() && !call.epilogue.is_some_and(|it| it.uses(Arg::Output(0)));
        let is_kept = plain.is_none();
        Strategy { call, k, flips, is_gemv, in_place, is_kept, packed, partials: None }
    }

    fn orient(&self, [down, across]: [usize; 2]) -> [usize; 2] {
        if self.flips { [across, down] } else { [down, across] }
    }

    fn turned<'g>(&self, grid: Grid<'g>) -> Grid<'g> {
        if self.flips { grid.t() } else { grid }
    }

    fn product(&self, Block { plane, corner, size, .. }: Block) -> BlockProduct<'a, T> {
        let (Call { cpu, arithmetic, alpha, beta, a, b, shares_b, .. }, k) = (*self.call, self.k);
        let columns = corner[1]..corner[1] + size[1];
        let a = Grid::plane(a, plane);
        let first_row = plane * a.size()[0] + corner[0];
        let (a, mut depth) =
            (a.part([corner[0], 0], [size[0], k]), arithmetic.k_block_depth(k.max(1)));
        let (a, b) = match (self.packed, b) {
            (Some(RightOperand::Blocks(b, rounded)), _) => {
                // A run of K blocks must not end inside a quantisation block.
                depth = DEPTH;
                (a, RightOperand::Blocks(b, rounded.from([first_row, 0])).part(0..k, columns))
            }
            (Some(packed), _) => (a, packed.part(0..k, columns)),
            (None, Right::Plain(b)) => {
                let b =
                    Grid::plane(b, if shares_b { 0 } else { plane }).rows(0..k).columns(columns);
                if self.flips {
                    (b.t(), RightOperand::Strided(a.t()))
                } else {
                    (a, RightOperand::Strided(b))
                }
            }
            (None, Right::Quantized(..)) => unreachable!("quantised weights are always packed"),
        };
        let (alpha, beta) = (T::of(alpha), T::of(beta));
        BlockProduct {
            isa: cpu.isa,
            arithmetic,
            is_gemv: self.is_gemv,
            alpha,
            beta,
            a,
            b,
            depth,
            beside: 0,
            prefix: Prefix::NONE,
        }
    }

    fn run_block(&self, block: Block, output: GridMut, epilogue: &Epilogue, rest: &mut Rest) {
        let extras = self.call.extras;
        let part = |at: usize| {
            self.turned(Grid::plane(&extras[at], block.plane).part(block.corner, block.size))
        };
        let operands = epilogue.operands(part);
        let mut product =
            BlockProduct { prefix: epilogue.prefix(&operands), ..self.product(block) };
        let mut output = if self.flips { output.t() } else { output };
        if self.in_place && product.arithmetic.is_narrow() {
            product.beside = Prefetcher::distance_to(output.view(), (0..extras.len()).map(part));
        }
        let multiply = |c: GridMut, finish: Finish| match &self.partials {
            Some(partials) => {
                partials.join::<T>(product.isa, self.orient(block.corner), c, &mut |rows, mut c| {
                    product.prefix.at([rows.start, 0]).apply::<T>(product.isa, c.reborrow());
                    finish(rows, c)
                })
            }
            None => runs::multiply(&product, c, finish),
        };
        if self.in_place {
            return multiply(output, &mut |rows, c| {
                rest.run(|at| part(at).rows(rows.clone()), None, c)
            });
        }

        let mut scratch = Scratch::new(Purpose::Sums);
        let mut sums =
            GridMut::dense(scratch.get::<T>(block.size[0] * block.size[1]), output.size());
        if self.call.beta != 0.0 {
            convert(product.isa, output.view(), sums.reborrow());
        }
        multiply(sums, &mut |rows, sums| {
            rest.run(|at| part(at).rows(rows.clone()), Some(sums.view()), output.rows(rows.clone()))
        });
    }
}
