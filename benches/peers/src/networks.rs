//! Ports of published models. `precisions.py` saves their weights under these names.

use blobmath::{nn::*, *};
use blobmath_models::Bert;

/// Computes the normalised mean embeddings of equally long token sequences, with the batch size that the server uses.
pub fn embed_texts(bert: &Bert, texts: &[Vec<u32>], all: &mut Blob) -> Result<()> {
    let (tokens, step) = (texts[0].len(), Bert::BATCH_TOKENS.div_ceil(texts[0].len()));
    (0..).step_by(step).zip(texts.chunks(step)).try_for_each(|(first, texts)| {
        let states = bert.encode(texts)?;
        let means = states.expr().reshape([texts.len(), tokens, INFER]).mean(1).eval()?;
        let lengths = means.expr().square().reduce(Reducer::Sum, &[1]).sqrt();
        assign(&mut all.slice_mut(0, first..first + texts.len())?, &means / lengths)
    })
}

struct Block {
    norm1: LayerNorm,
    attention: MultiheadAttention,
    norm2: LayerNorm,
    up: Linear,
    down: Linear,
}
parameters!(Block { norm1, attention, norm2, up, down });

/// A pre-norm transformer with a head width of 64. When it is causal, it uses GPT-2's tanh approximation of GELU.
struct Transformer {
    blocks: Vec<Block>,
    norm: LayerNorm,
}
parameters!(Transformer { blocks, norm });

impl Transformer {
    fn new(layers: usize, width: usize, eps: f64) -> Result<Transformer> {
        let norm = || {
            LayerNorm::new(width).map(|mut norm| {
                norm.eps = eps;
                norm
            })
        };
        let block = |_| {
            let (up, down) = (Linear::new(width, 4 * width)?, Linear::new(4 * width, width)?);
            let attention = MultiheadAttention::new(width, width / 64)?;
            Ok(Block { norm1: norm()?, attention, norm2: norm()?, up, down })
        };
        Ok(Transformer { blocks: (0..layers).map(block).collect::<Result<_>>()?, norm: norm()? })
    }

    fn forward<'a>(&'a self, x: Expr<'a>, causal: Option<Attend<'a>>) -> Expr<'a> {
        self.norm.forward(self.blocks.iter().fold(x, |x, it| {
            let how = causal.clone().unwrap_or_default();
            let x = &x + it.attention.forward(it.norm1.forward(&x), how);
            let hidden = it.up.forward(it.norm2.forward(&x));
            &x + it.down.forward(if causal.is_some() { hidden.gelu_tanh() } else { hidden.gelu() })
        }))
    }
}

/// DINOv2-small, for one image of 224x224.
pub struct Dino {
    patches: Conv,
    first: Blob,
    positions: Blob,
    transformer: Transformer,
}
parameters!(Dino { patches, first, positions, transformer });

impl Dino {
    pub fn new() -> Result<Dino> {
        Ok(Dino {
            patches: Conv::new(3, 384, [14, 14], Slide::new().stride(14))?,
            first: Blob::zeros([1, 1, 384], DType::F32)?,
            positions: Blob::zeros([1, 257, 384], DType::F32)?,
            transformer: Transformer::new(12, 384, 1e-6)?,
        })
    }

    pub fn forward<'a>(&'a self, image: &'a Blob) -> Expr<'a> {
        let patches = self.patches.forward(image).permute(&[0, 2, 3, 1]).reshape([1, INFER, 384]);
        self.transformer.forward(concat(1, [self.first.expr(), patches]) + &self.positions, None)
    }
}

/// The encoder of Whisper-tiny.
pub struct Whisper {
    conv1: Conv,
    conv2: Conv,
    positions: Blob,
    transformer: Transformer,
}
parameters!(Whisper { conv1, conv2, positions, transformer });

impl Whisper {
    pub fn new() -> Result<Whisper> {
        Ok(Whisper {
            conv1: Conv::new(80, 384, [3], Slide::new().padding(1))?,
            conv2: Conv::new(384, 384, [3], Slide::new().stride(2).padding(1))?,
            positions: Blob::zeros([1500, 384], DType::F32)?,
            transformer: Transformer::new(4, 384, 1e-5)?,
        })
    }

    pub fn forward<'a>(&'a self, spectrogram: &'a Blob) -> Expr<'a> {
        let x = self.conv2.forward(self.conv1.forward(spectrogram).gelu()).gelu();
        self.transformer.forward(x.swap_axes(1, 2) + &self.positions, None)
    }
}

/// distilgpt2, without its dropout.
pub struct DistilGpt2 {
    tokens: Embedding,
    positions: Blob,
    transformer: Transformer,
}
parameters!(DistilGpt2 { tokens, positions, transformer });

impl DistilGpt2 {
    pub fn new() -> Result<DistilGpt2> {
        let (tokens, positions) =
            (Embedding::new(50_257, 768)?, Blob::zeros([1024, 768], DType::F32)?);
        Ok(DistilGpt2 { tokens, positions, transformer: Transformer::new(6, 768, 1e-5)? })
    }

    pub fn forward<'a>(&'a self, ids: &'a Blob) -> Expr<'a> {
        self.attending(ids, Attend::new().causal())
    }

    pub fn attending<'a>(&'a self, ids: &'a Blob, how: Attend<'a>) -> Expr<'a> {
        let x = self.tokens.forward(ids) + self.positions.expr().slice(0, ..ids.shape()[1]);
        self.transformer.forward(x, Some(how)).matmul(self.tokens.weight.t())
    }
}

type Unit = (Conv, BatchNorm);

fn unit(channels: usize, outputs: usize, size: usize, stride: usize) -> Result<Unit> {
    let conv =
        Conv::new(channels, outputs, [size; 2], Slide::new().stride(stride).padding(size / 2))?;
    Ok((conv.without_bias(), BatchNorm::new(outputs)?))
}

struct Bottleneck {
    units: [Unit; 3],
    downsample: Option<Unit>,
}
parameters!(Bottleneck { units, downsample });

pub struct ResNet50 {
    stem: Unit,
    blocks: Vec<Bottleneck>,
    fc: Linear,
}
parameters!(ResNet50 { stem, blocks, fc });

impl ResNet50 {
    pub fn new() -> Result<ResNet50> {
        let (mut blocks, mut channels) = (Vec::new(), 64);
        for (width, count) in [(64, 3), (128, 4), (256, 6), (512, 3)] {
            for index in 0..count {
                let (stride, outputs) = (if index == 0 && width > 64 { 2 } else { 1 }, 4 * width);
                let units = [
                    unit(channels, width, 1, 1)?,
                    unit(width, width, 3, stride)?,
                    unit(width, outputs, 1, 1)?,
                ];
                let downsample =
                    (index == 0).then(|| unit(channels, outputs, 1, stride)).transpose()?;
                blocks.push(Bottleneck { units, downsample });
                channels = outputs;
            }
        }
        Ok(ResNet50 { stem: unit(3, 64, 7, 2)?, blocks, fc: Linear::new(channels, 1000)? })
    }

    pub fn forward<'a>(&'a self, image: &'a Blob) -> Expr<'a> {
        let x =
            self.stem.forward(image.expr()).relu().max_pool(Pool::new([3, 3]).stride(2).padding(1));
        let x = self.blocks.iter().fold(x, |x, Bottleneck { units: [a, b, c], downsample }| {
            let y = c.forward(b.forward(a.forward(x.clone()).relu()).relu());
            (y + downsample.forward(x)).relu()
        });
        self.fc.forward(x.mean([2, 3]))
    }
}
