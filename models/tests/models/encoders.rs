//! RoBERTa, MPNet and ResNets. The tests of `examples/serve` and `examples/classify` cover BERT and pretrained weights.

use std::collections::BTreeMap;

use blobmath::{Blob, nn::Parameters};
use blobmath_models::{ResNet, SentenceTransformer};

use crate::*;

#[test]
fn each_family_gives_the_vectors_of_sentence_transformers() {
    let (texts, families): (Vec<String>, BTreeMap<String, Vec<Vec<f32>>>) =
        serde_json::from_str(include_str!("../fixtures/encoders.json")).unwrap();
    for (family, wanted) in families {
        let model = SentenceTransformer::open(&format!("tests/fixtures/{family}")).unwrap();
        let (got, wanted) =
            (model.encode(&texts).unwrap().to_vec::<f32>().unwrap(), wanted.concat());
        let is_near = got.iter().zip(&wanted).all(|(got, wanted)| (got - wanted).abs() < 2e-5);
        assert!(is_near && got.len() == wanted.len(), "{family}: {got:?} against {wanted:?}");
        // Only the start of a huge text is read.
        assert_eq!(model.tokens(&texts[2].repeat(2000)).unwrap(), model.tokens(&texts[2]).unwrap());
    }
}

#[test]
fn a_resnet_is_known_by_its_tensors_and_another_family_by_its_config() {
    let folder = tempfile::tempdir().unwrap();
    let (name, images) =
        (folder.path().to_str().unwrap(), Blob::gaussian([1, 3, 32, 32], 0, 1).unwrap());
    // These are the counts of torchvision's models.
    for (depth, count) in
        [(18, 11_689_512), (34, 21_797_672), (50, 25_557_032), (101, 44_549_160), (152, 60_192_808)]
    {
        let model = ResNet::new(depth, 1000).unwrap();
        let learned = model
            .named()
            .into_iter()
            .filter(|(name, _)| name.ends_with("weight") || name.ends_with("bias"));
        assert_eq!(learned.map(|(_, it)| it.len()).sum::<usize>(), count);
    }
    let mut saved = ResNet::new(50, 7).unwrap();
    saved.set_training(false);
    saved.save(folder.path().join("model.safetensors")).unwrap();
    let logits = |model: &ResNet| model.forward(&images).to_vec::<f32>().unwrap();
    assert_eq!(logits(&ResNet::open(name).unwrap()), logits(&saved));
    for (config, cause) in
        [(r#"{"model_type": "vit"}"#, "vit"), (r#"{"architecture": "resnet50d"}"#, "resnet50d")]
    {
        fs::write(folder.path().join("config.json"), config).unwrap();
        assert!(ResNet::open(name).is_err_and(|error| error.to_string().contains(cause)));
    }
}
