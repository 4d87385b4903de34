//! Loads the training and test images: the built-in digits, or a folder of MNIST-style idx files.

use std::{
    fs::File,
    io::BufReader,
    path::{Path, PathBuf},
};

use blobmath::{
    Blob, DType, Shape,
    data::{Dataset as _, Loader},
};

use super::idx;
use crate::Fallible;

/// The training set or the test set: a matrix with one flattened image in each row, and the labels.
pub struct Split {
    pub images: Blob,
    pub labels: Blob,
}

impl Split {
    #[expect(clippy::len_without_is_empty, reason = "a split is never empty")]
    pub fn len(&self) -> usize {
        self.labels.len()
    }

    /// Returns a loader without prefetching. It builds each batch on the caller's context, so images that are on a GPU
    /// stay there.
    pub fn into_loader(self, batch_size: usize) -> blobmath::Result<Loader<[Blob; 2]>> {
        Ok(Loader::new([self.images, self.labels], batch_size)?.prefetch(0))
    }
}

pub struct Dataset {
    pub train: Split,
    pub test: Split,
    pub classes: usize,
    /// The shape of one image before it was flattened.
    pub image: Shape,
    /// A checksum of the training images and labels, by which a checkpoint recognises its data.
    pub fingerprint: u64,
}

impl Dataset {
    /// Loads the UCI optical digits, by Alpaydin and Kaynak (CC BY 4.0). Every fifth image is held out for testing.
    pub fn digits() -> Fallible<Dataset> {
        let images = idx::read(&include_bytes!("digits/images-idx3-ubyte.gz")[..])?;
        let labels = idx::read(&include_bytes!("digits/labels-idx1-ubyte.gz")[..])?;
        let (test, train): (Vec<_>, Vec<_>) =
            (0..labels.len()).partition(|position| position % 5 == 0);
        let all = [images, labels];
        let split =
            |positions| all.batch(positions).map(|[images, labels]| Split { images, labels });
        Dataset::from_bytes(split(&train)?, split(&test)?)
    }

    /// Loads the four idx files of an MNIST-style folder: the images and the labels, for training and for testing.
    pub fn from_folder(folder: &Path) -> Fallible<Dataset> {
        let ([train_images, train_labels], [test_images, test_labels]) =
            (load_pair(folder, "train")?, load_pair(folder, "t10k")?);
        if train_images.values.shape()[1..] != test_images.values.shape()[1..] {
            return Err(
                format!("{test_images} and {train_images} have images of different sizes").into()
            );
        }
        let (last_class, last_tested) =
            (greatest(&train_labels.values)?, greatest(&test_labels.values)?);
        if last_tested > last_class {
            return Err(format!(
                "{test_labels} has the label {last_tested}, but {train_labels} has no label above {last_class}"
            )
            .into());
        }
        Dataset::from_bytes(
            Split { images: train_images.values, labels: train_labels.values },
            Split { images: test_images.values, labels: test_labels.values },
        )
    }

    /// Flattens each image into a row of floats, scaled so that the training pixels range from 0 to 1.
    fn from_bytes(train: Split, test: Split) -> Fallible<Dataset> {
        let (brightest, classes) =
            (greatest(&train.images)?.max(1.0), greatest(&train.labels)? as usize + 1);
        let checksum = |bytes: &Blob| {
            let mut crc = flate2::Crc::new();
            bytes.to_vec().map(|bytes| crc.update(&bytes)).map(|()| u64::from(crc.sum()))
        };
        let fingerprint = checksum(&train.images)? << 32 | checksum(&train.labels)?;
        let scaled = |Split { images, labels }: Split| {
            let rows = [labels.len(), images.len() / labels.len()];
            (images.expr().reshape(rows).cast(DType::F32) / brightest)
                .eval()
                .map(|images| Split { images, labels })
        };
        let image = train.images.shape()[1..].into();
        Ok(Dataset { train: scaled(train)?, test: scaled(test)?, classes, image, fingerprint })
    }
}

fn greatest(values: &Blob) -> blobmath::Result<f64> {
    values.max(..).item()
}

struct IdxFile {
    path: PathBuf,
    values: Blob,
}

impl std::fmt::Display for IdxFile {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}, of shape {},", self.path.display(), self.values.shape())
    }
}

fn load_pair(folder: &Path, split: &str) -> Fallible<[IdxFile; 2]> {
    let (images, labels) =
        (load(folder, split, "images", "idx3")?, load(folder, split, "labels", "idx1")?);
    let [image_shape, label_shape]: [&Shape; 2] = [images.values.shape(), labels.values.shape()];
    if image_shape.len() < 2 || images.values.is_empty() {
        return Err(format!("{images} holds no images").into());
    }
    if label_shape[..] != image_shape[..1] {
        return Err(format!(
            "{labels} does not hold one label for each image that {images} contains"
        )
        .into());
    }
    Ok([images, labels])
}

fn load(folder: &Path, split: &str, content: &str, format: &str) -> Fallible<IdxFile> {
    // Some archivers unpack these files with a dot before `idx`.
    let names = ["-", "."].map(|joint| {
        ["", ".gz"].map(|end| folder.join(format!("{split}-{content}{joint}{format}-ubyte{end}")))
    });
    let path = names.as_flattened().iter().find(|path| path.is_file());
    let path = path
        .ok_or_else(|| format!("{} is missing, with or without .gz", names[0][0].display()))?
        .clone();
    let file = File::open(&path).map_err(|error| format!("cannot be opened: {error}"));
    let values = file
        .and_then(|file| idx::read(BufReader::new(file)))
        .map_err(|why| format!("{} {why}", path.display()))?;
    Ok(IdxFile { path, values })
}
