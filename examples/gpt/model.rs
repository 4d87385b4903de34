//! A small GPT. Each pre-norm transformer block has causal self-attention followed by an MLP.

use blobmath::{nn::*, *};

pub const CONTEXT: usize = 64;
const WIDTH: usize = 128;

struct Block {
    norm1: LayerNorm,
    attention: MultiheadAttention,
    norm2: LayerNorm,
    up: Linear,
    down: Linear,
}
parameters!(Block { norm1, attention, norm2, up, down });

impl Block {
    fn new() -> Result<Block> {
        let (norm1, norm2) = (LayerNorm::new(WIDTH)?, LayerNorm::new(WIDTH)?);
        let (up, down) = (Linear::new(WIDTH, 4 * WIDTH)?, Linear::new(4 * WIDTH, WIDTH)?);
        Ok(Block { norm1, attention: MultiheadAttention::new(WIDTH, 4)?, norm2, up, down })
    }

    fn forward<'a>(&'a self, x: Expr<'a>) -> Expr<'a> {
        let x = &x + self.attention.forward(self.norm1.forward(&x), Attend::new().causal());
        &x + self.down.forward(self.up.forward(self.norm2.forward(&x)).gelu())
    }
}

pub struct Gpt {
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
}
parameters!(Gpt { tokens, positions, blocks, norm, head });

impl Gpt {
    pub fn new(letters: usize) -> Result<Gpt> {
        let (tokens, positions) =
            (Embedding::new(letters, WIDTH)?, Embedding::new(CONTEXT, WIDTH)?);
        let blocks = (0..4).map(|_| Block::new()).collect::<Result<_>>()?;
        let (norm, head) = (LayerNorm::new(WIDTH)?, Linear::new(WIDTH, letters)?);
        Ok(Gpt { tokens, positions, blocks, norm, head })
    }

    pub fn forward<'a>(&'a self, ids: &'a Blob) -> Expr<'a> {
        let x = self.tokens.forward(ids) + self.positions.weight.expr().slice(0, ..ids.shape()[1]);
        let x = self.blocks.iter().fold(x, |x, block| block.forward(x));
        self.head.forward(self.norm.forward(x))
    }
}
