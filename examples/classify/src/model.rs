//! ResNet-18, with the names that torchvision and timm give its weights.

use blobmath::{nn::*, *};

fn conv(channels: usize, outputs: usize, size: usize, stride: usize) -> Result<Conv> {
    let slide = Slide::new().stride(stride).padding(size / 2);
    Conv::new(channels, outputs, [size; 2], slide).map(Conv::without_bias)
}

struct Block {
    conv1: Conv,
    bn1: BatchNorm,
    conv2: Conv,
    bn2: BatchNorm,
    downsample: Option<(Conv, BatchNorm)>,
}
parameters!(Block { conv1, bn1, conv2, bn2, downsample });

impl Block {
    fn new(channels: usize, outputs: usize) -> Result<Block> {
        let (stride, norm) = (outputs / channels, || BatchNorm::new(outputs));
        let (conv1, conv2) = (conv(channels, outputs, 3, stride)?, conv(outputs, outputs, 3, 1)?);
        let shortcut = (conv(channels, outputs, 1, 2)?, norm()?);
        let downsample = (stride > 1).then_some(shortcut);
        Ok(Block { conv1, bn1: norm()?, conv2, bn2: norm()?, downsample })
    }

    fn forward<'a>(&'a self, x: Expr<'a>) -> Expr<'a> {
        let y = self.conv2.forward(self.bn1.forward(self.conv1.forward(&x)).relu());
        (self.bn2.forward(y) + self.downsample.forward(x)).relu()
    }
}

pub struct ResNet {
    conv1: Conv,
    bn1: BatchNorm,
    layer1: [Block; 2],
    layer2: [Block; 2],
    layer3: [Block; 2],
    layer4: [Block; 2],
    fc: Linear,
}
parameters!(ResNet { conv1, bn1, layer1, layer2, layer3, layer4, fc });

impl ResNet {
    pub fn new() -> Result<ResNet> {
        let layer = |from, to| Ok::<_, Error>([Block::new(from, to)?, Block::new(to, to)?]);
        let (conv1, bn1, fc) = (conv(3, 64, 7, 2)?, BatchNorm::new(64)?, Linear::new(512, 1000)?);
        let (layer1, layer2) = (layer(64, 64)?, layer(64, 128)?);
        let (layer3, layer4) = (layer(128, 256)?, layer(256, 512)?);
        Ok(ResNet { conv1, bn1, layer1, layer2, layer3, layer4, fc })
    }

    pub fn forward<'a>(&'a self, x: Expr<'a>) -> Expr<'a> {
        let x = self.bn1.forward(self.conv1.forward(x)).relu();
        let x = x.max_pool(Pool::new([3, 3]).stride(2).padding(1));
        let blocks = [&self.layer1, &self.layer2, &self.layer3, &self.layer4].into_iter().flatten();
        self.fc.forward(blocks.fold(x, |x, block| block.forward(x)).mean([2, 3]))
    }
}
