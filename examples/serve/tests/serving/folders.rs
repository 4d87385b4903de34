//! Each option in a model's folder is either honoured or rejected by name. The fixtures come from `tests/folders.py`.

use std::{collections::BTreeMap, fs, path::Path, process::Command};

use blobmath::{Blob, DType, io};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::server::*;

fn tiny_model() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut copy = Command::new("cp");
    copy.args(["-R", "tests/serving/fixtures/tiny/."]).arg(folder.path());
    assert!(copy.status().unwrap().success());
    folder
}

fn serve(folder: &TempDir) -> Server {
    Server::start(&["--model", folder.path().to_str().unwrap()])
}

#[track_caller]
fn assert_refused(folder: &TempDir, causes: &[&str]) {
    // A server that accepts the folder still exits, since it has no such device.
    let arguments = ["--model", folder.path().to_str().unwrap(), "--workers", "cuda:99"];
    let message = String::from_utf8(command(&arguments).output().unwrap().stderr).unwrap();
    assert!(causes.iter().all(|cause| message.contains(cause)), "{causes:?}: {message}");
}

fn edit_json(path: &Path, edit: impl FnOnce(&mut Value)) {
    let mut json = fs::read_to_string(path).map_or(json!({}), |text| text.parse().unwrap());
    edit(&mut json);
    fs::write(path, json.to_string()).unwrap();
}

fn edit_tensors(path: &Path, edit: impl FnOnce(&mut BTreeMap<String, Blob>)) {
    let mut tensors = io::load_safetensors(path).unwrap();
    edit(&mut tensors);
    io::save_safetensors(path, &tensors).unwrap();
}

#[test]
fn each_folder_gives_the_vectors_of_sentence_transformers() {
    let mut lines = include_str!("fixtures/folders.jsonl").lines();
    let texts: Vec<String> = serde_json::from_str(lines.next().unwrap()).unwrap();
    for case in lines.map(|line| line.parse::<Value>().unwrap()) {
        let (folder, name) = (tiny_model(), &case["name"]);
        for (file, content) in case["files"].as_object().unwrap() {
            match content {
                Value::Null => fs::remove_file(folder.path().join(file)).unwrap(),
                _ => fs::write(folder.path().join(file), content.to_string()).unwrap(),
            }
        }
        let server = serve(&folder);
        let wanted: Vec<Vec<f32>> = serde_json::from_value(case["embeddings"].clone()).unwrap();
        let request = json!({"input": texts, "dimensions": wanted[0].len()});
        let got = embeddings(&answer(server.send(request.to_string())).1);
        assert_eq!(server.embed(texts[1].clone()), got[1..2], "{name}");
        let (got, wanted) = (got.concat(), wanted.concat());
        let is_near = got.iter().zip(&wanted).all(|(got, wanted)| (got - wanted).abs() < 2e-5);
        assert!(is_near && got.len() == wanted.len(), "{name}: {got:?} against {wanted:?}");
    }
}

#[test]
fn an_option_that_is_not_run_is_refused_by_name() {
    let options = json!({
        "config.json": {
            "model_type": "deberta", "hidden_act": "mish", "position_embedding_type": "relative_key",
            "is_decoder": true, "is_causal": true, "auto_map": {"AutoModel": "a.B"},
            "quantization_config": {"bits": 8}, "layer_norm_eps": "small", "num_attention_heads": 0,
        },
        "config_sentence_transformers.json": {
            "model_type": "SparseEncoder", "default_prompt_name": "absent", "truncate_dim": 0, "novelty": 1,
        },
        "sentence_bert_config.json": {
            "transformer_task": "fill-mask", "module_output_name": "sentence_embedding",
            "modality_config": {"text": {"method": "forward", "method_output_name": "pooler_output"}},
            "processing_kwargs": {"text": {"max_length": 4}}, "model_args": {"revision": "old"},
            "max_seq_length": -1,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "BertJapaneseTokenizer", "truncation_side": "middle",
            "cls_token": "<s>", "extra_special_tokens": ["[Q]"],
        },
        "1_Pooling/config.json": {"pooling_mode": ["mean", "median"], "embedding_dimension": 5, "novelty": 1},
        "2_Dense/config.json": {
            "activation_function": "torch.nn.Mish", "module_input_name": "token_embeddings", "in_features": 5,
        },
        "3_LayerNorm/config.json": {"dimension": 5},
        "6_Normalize/config.json": {"module_output_name": "other"},
    });
    for (file, options) in options.as_object().unwrap() {
        for (key, value) in options.as_object().unwrap() {
            let folder = tiny_model();
            edit_json(&folder.path().join(file), |json| json[key] = value.clone());
            assert_refused(&folder, &[file, key]);
        }
    }
}

#[test]
fn a_module_that_is_not_run_is_refused_by_name() {
    for (index, key, value) in [
        (0, "type", "sentence_transformers.models.StaticEmbedding"),
        (1, "type", "sentence_transformers.models.WeightedLayerPooling"),
        (2, "type", "sentence_transformers.models.Router"),
        (2, "type", "my_package.Dense"),
        (2, "path", "../2_Dense"),
    ] {
        let folder = tiny_model();
        edit_json(&folder.path().join("modules.json"), |json| json[index][key] = value.into());
        assert_refused(&folder, &["modules.json", value]);
    }
    let folder = tiny_model();
    fs::write(folder.path().join("adapter_config.json"), "{}").unwrap();
    assert_refused(&folder, &["adapter_config.json"]);
}

#[test]
fn a_tensor_that_does_not_fit_is_refused_by_name() {
    let words = "embeddings.word_embeddings.weight";
    for (file, name, dtype, cause) in [
        ("model.safetensors", "encoder.layer.1.output.dense.bias", DType::F32, "no use"),
        ("5_Dense/model.safetensors", "linear.bias", DType::F32, "no use"),
        ("model.safetensors", words, DType::F32, "is (4,), but must be (21,4)"),
        ("model.safetensors", "embeddings.LayerNorm.bias", DType::I64, "must be a float"),
    ] {
        let folder = tiny_model();
        edit_tensors(&folder.path().join(file), |tensors| {
            tensors.insert(name.into(), Blob::zeros([4], dtype).unwrap());
        });
        assert_refused(&folder, &[file, name, cause]);
    }
    let folder = tiny_model();
    let pointer = "version https://git-lfs.github.com/spec/v1\n";
    fs::write(folder.path().join("model.safetensors"), pointer).unwrap();
    assert_refused(&folder, &["Git LFS pointer"]);
}

#[test]
fn the_tensor_names_of_a_pretraining_checkpoint_give_the_same_vectors() {
    let folder = tiny_model();
    let wanted = serve(&folder).embed("a cat");
    edit_tensors(&folder.path().join("model.safetensors"), |tensors| {
        let old = |name: String| format!("bert.{}", name.replace("Norm.weight", "Norm.gamma"));
        *tensors = std::mem::take(tensors).into_iter().map(|(name, it)| (old(name), it)).collect();
        tensors.insert("cls.predictions.bias".into(), Blob::zeros([21], DType::F32).unwrap());
    });
    assert_eq!(serve(&folder).embed("a cat"), wanted);
}
