//! ResNets, with the parameter names of torchvision and timm.

use anyhow::{Context as _, bail};
use blobmath::{io::Archive, nn::*, *};
use serde_json::Map;

use crate::{hub, settings::Settings};

/// Each depth, with the number of blocks in each of its four stages. Depths from 50 on use bottleneck blocks.
const DEPTHS: [(usize, [usize; 4]); 5] = [
    (18, [2, 2, 2, 2]),
    (34, [3, 4, 6, 3]),
    (50, [3, 4, 6, 3]),
    (101, [3, 4, 23, 3]),
    (152, [3, 8, 36, 3]),
];

fn conv(channels: usize, outputs: usize, size: usize, stride: usize) -> Result<Conv> {
    let slide = Slide::new().stride(stride).padding(size / 2);
    Conv::new(channels, outputs, [size; 2], slide).map(Conv::without_bias)
}

struct Block {
    conv1: Conv,
    bn1: BatchNorm,
    conv2: Conv,
    bn2: BatchNorm,
    /// Only a bottleneck block has `conv3` and `bn3`.
    conv3: Option<Conv>,
    bn3: Option<BatchNorm>,
    downsample: Option<(Conv, BatchNorm)>,
}
parameters!(Block { conv1, bn1, conv2, bn2, conv3, bn3, downsample });

impl Block {
    /// Builds a bottleneck block if `outputs` exceeds the inner `width`, and otherwise a basic block.
    fn new([channels, width, outputs]: [usize; 3], stride: usize) -> Result<Block> {
        let (conv1, conv2, conv3) = match outputs > width {
            true => (
                conv(channels, width, 1, 1)?,
                conv(width, width, 3, stride)?,
                Some(conv(width, outputs, 1, 1)?),
            ),
            false => (conv(channels, width, 3, stride)?, conv(width, width, 3, 1)?, None),
        };
        let (bn1, bn2, bn3) = (
            BatchNorm::new(width)?,
            BatchNorm::new(width)?,
            conv3.is_some().then_some(BatchNorm::new(outputs)?),
        );
        let shortcut =
            || Ok::<_, Error>((conv(channels, outputs, 1, stride)?, BatchNorm::new(outputs)?));
        let downsample = (channels != outputs).then(shortcut).transpose()?;
        Ok(Block { conv1, bn1, conv2, bn2, conv3, bn3, downsample })
    }

    fn forward<'a>(&'a self, x: Expr<'a>) -> Expr<'a> {
        let y = self.bn1.forward(self.conv1.forward(&x)).relu();
        let mut y = self.bn2.forward(self.conv2.forward(y));
        if let (Some(conv), Some(norm)) = (&self.conv3, &self.bn3) {
            y = norm.forward(conv.forward(y.relu()));
        }
        (y + self.downsample.forward(x)).relu()
    }
}

/// A ResNet-18, 34, 50, 101 or 152. It has [`Parameters`], so it can be prepared, fine-tuned and saved.
///
/// ```no_run
/// # use blobmath::*;
/// let model = blobmath_models::ResNet::open("timm/resnet50.a1_in1k")?;
/// let images = Blob::zeros([1, 3, 224, 224], DType::F32)?;
/// assert_eq!(model.forward(&images).eval()?.shape(), [1, 1000]);
/// # anyhow::Ok(())
/// ```
pub struct ResNet {
    conv1: Conv,
    bn1: BatchNorm,
    layer1: Vec<Block>,
    layer2: Vec<Block>,
    layer3: Vec<Block>,
    layer4: Vec<Block>,
    /// The classifier, which maps the pooled features to logits. Replace it to fine-tune for other classes.
    pub fc: Linear,
}
parameters!(ResNet { conv1, bn1, layer1, layer2, layer3, layer4, fc });

impl ResNet {
    /// Creates a ResNet with random weights, for training.
    pub fn new(depth: usize, classes: usize) -> anyhow::Result<ResNet> {
        let Some(&(_, counts)) = DEPTHS.iter().find(|it| it.0 == depth) else {
            bail!("the depth is {depth}, but must be 18, 34, 50, 101 or 152")
        };
        let (mut channels, expansion) = (64, if depth >= 50 { 4 } else { 1 });
        let (conv1, bn1) = (conv(3, channels, 7, 2)?, BatchNorm::new(channels)?);
        let mut stage = |stage: usize| {
            let block = |index| {
                let (width, stride) = (64 << stage, if stage > 0 && index == 0 { 2 } else { 1 });
                Block::new(
                    [std::mem::replace(&mut channels, width * expansion), width, width * expansion],
                    stride,
                )
            };
            (0..counts[stage]).map(block).collect::<Result<_>>()
        };
        let (layer1, layer2, layer3, layer4) = (stage(0)?, stage(1)?, stage(2)?, stage(3)?);
        Ok(ResNet {
            conv1,
            bn1,
            layer1,
            layer2,
            layer3,
            layer4,
            fc: Linear::new(channels, classes)?,
        })
    }

    /// Loads a model for inference, from the Hugging Face Hub or a local folder. Its `model.safetensors` may use the
    /// tensor names of torchvision, timm or `transformers`.
    pub fn open(model: &str) -> anyhow::Result<ResNet> {
        require_resnet(Settings::read_optional(hub::optional_file(model, "config.json")?)?)?;
        let path = hub::file(model, "model.safetensors")?;
        let archive = Archive::open(&path)?;
        let find = |wanted: &str| archive.names().find(|name| torchvision_name(name) == wanted);
        let is_bottleneck = find("layer1.0.conv3.weight").is_some();
        let fits = |&(depth, counts): &(usize, [usize; 4])| {
            (depth >= 50) == is_bottleneck
                && find(&format!("layer3.{}.conv1.weight", counts[2])).is_none()
        };
        let depth = DEPTHS.into_iter().find(fits).context("it is deeper than a ResNet-152")?.0;
        let classes =
            find("fc.bias").with_context(|| format!("{} has no fc.bias", path.display()))?;
        let mut resnet = ResNet::new(depth, archive.shape(classes)?.iter().product())?;
        resnet.load_renamed(&path, |name| Some(torchvision_name(name)))?;
        resnet.set_training(false);
        Ok(resnet)
    }

    /// The names of a model's classes, from the `id2label` of its `config.json`.
    pub fn labels(model: &str) -> anyhow::Result<Vec<String>> {
        let mut file = Settings::read(&hub::file(model, "config.json")?)?;
        let names: Map<_, _> = file.required("id2label")?;
        let labels =
            (0..names.len()).map(|class| Some(names.get(&class.to_string())?.as_str()?.into()));
        labels
            .collect::<Option<_>>()
            .ok_or_else(|| file.error("id2label", "must name each class from 0 on"))
    }

    /// Maps images of shape `(n, 3, height, width)` to logits of shape `(n, classes)`.
    pub fn forward<'a>(&'a self, images: impl Into<Expr<'a>>) -> Expr<'a> {
        let x = self.bn1.forward(self.conv1.forward(images)).relu();
        let x = x.max_pool(Pool::new([3, 3]).stride(2).padding(1));
        let blocks = [&self.layer1, &self.layer2, &self.layer3, &self.layer4].into_iter().flatten();
        self.fc.forward(blocks.fold(x, |x, block| block.forward(x)).mean([2, 3]))
    }
}

/// Rejects other model families, and ResNet variants that compute differently although their tensors have the same
/// shapes.
fn require_resnet(mut config: Settings) -> anyhow::Result<()> {
    config.only("model_type", "resnet")?;
    if let Some(name) = config.take::<String>("architecture")?
        && !DEPTHS.iter().any(|(depth, _)| name == format!("resnet{depth}"))
    {
        return Err(config.error(
            "architecture",
            format!("is {name:?}, but must be resnet18, 34, 50, 101 or 152"),
        ));
    }
    config.only("hidden_act", "relu")?;
    config.only("global_pool", "avg")?;
    config.forbid(&["model_args"])?;
    ["downsample_in_first_stage", "downsample_in_bottleneck"]
        .into_iter()
        .try_for_each(|key| config.only(key, false))
}

/// Translates a `transformers` tensor name to torchvision's. Any other name is returned unchanged.
fn torchvision_name(name: &str) -> String {
    let next = |number: &str| number.parse::<u8>().map_or(0, |it| usize::from(it) + 1);
    let layer = |kind: &str, number: usize| {
        format!("{}{number}", if kind == "convolution" { "conv" } else { "bn" })
    };
    match name.split('.').collect::<Vec<_>>()[..] {
        ["classifier", "1", part] => format!("fc.{part}"),
        ["resnet", "embedder", "embedder", kind, part] => format!("{}.{part}", layer(kind, 1)),
        ["resnet", "encoder", "stages", stage, "layers", block, "layer", number, kind, part] => {
            format!("layer{}.{block}.{}.{part}", next(stage), layer(kind, next(number)))
        }
        ["resnet", "encoder", "stages", stage, "layers", block, "shortcut", kind, part] => {
            format!(
                "layer{}.{block}.downsample.{}.{part}",
                next(stage),
                u8::from(kind != "convolution")
            )
        }
        _ => name.into(),
    }
}
