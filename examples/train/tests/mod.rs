use std::{fs, path::Path};

use blobmath::{Result, assign, nn::Parameters};
use blobmath_examples::by_hand::model as by_hand;
use flate2::{Compression, write::GzEncoder};

use super::*;

#[cfg(feature = "mpi")]
mod together;

const WIDTHS: [usize; 4] = [64, 256, 128, 10];

fn step(state: &mut State, x: &Blob, labels: &Blob) -> Result<Blob> {
    state.adam.step(&mut state.model, |model| model.loss(x, labels))
}

fn pin(threads: usize) -> Result<()> {
    Context::builder(Device::cpu()).threads(threads).seed(3).build()?.pin()
}

fn report(arguments: &[&str]) -> Fallible<String> {
    let mut report = Vec::new();
    train(
        &Options::try_parse_from([&["train"], arguments].concat())?,
        &Ranks::alone(),
        &mut report,
    )?;
    Ok(String::from_utf8(report)?)
}

/// Returns whether OpenCL is available, and reports a skip if it is not. Under `.ci/run`, a skip is a failure.
fn has_opencl() -> bool {
    let Err(error) = "opencl".parse().and_then(Context::new) else { return true };
    assert!(std::env::var_os("BLOBMATH_NO_SKIPS").is_none(), "{error}");
    let _ = writeln!(io::stderr(), "skipped: {error}");
    false
}

fn accuracy_in(report: &str) -> Fallible<f64> {
    let percent = report
        .lines()
        .last()
        .and_then(|line| line.strip_prefix("test accuracy ")?.strip_suffix('%'));
    Ok(percent.ok_or("no accuracy")?.parse()?)
}

#[test]
fn the_profile_comes_before_the_last_line() -> Fallible<()> {
    let report = report(&["--profile", "--epochs", "1"])?;
    assert!(report.contains("GFLOP/s") && report.contains("model.rs"), "{report}");
    accuracy_in(&report).map(drop)
}

#[test]
fn the_digits_are_learnt() -> Fallible<()> {
    let report = report(&[])?;
    assert!(
        report.contains("1437 training and 360 test images, 64 pixels, 10 classes"),
        "{report}"
    );
    assert_eq!(report.lines().filter(|line| line.ends_with("samples/s")).count(), 30);
    assert!(accuracy_in(&report)? >= 95.0, "{report}");
    Ok(())
}

#[test]
fn losses_and_weights_have_the_same_bits_at_any_thread_count() -> Fallible<()> {
    let bits_with = |threads| -> Fallible<Vec<u64>> {
        pin(threads)?;
        let data = Dataset::digits()?.train.into_loader(BATCH)?.shuffle(0);
        let mut state = State::new(WIDTHS, 0)?;
        let mut values = (0..3)
            .map(|_| run_epoch(&mut state, &data, &Ranks::alone(), &ProgressBar::hidden()))
            .collect::<Result<Vec<_>>>()?;
        for (_, parameter) in state.model.named() {
            values.extend(parameter.as_slice::<f32>()?.iter().map(|&x| f64::from(x)));
        }
        Ok(values.into_iter().map(f64::to_bits).collect())
    };
    let alone = bits_with(1)?;
    assert!(alone == bits_with(2)? && alone == bits_with(7)?);
    Ok(())
}

#[test]
fn a_warm_epoch_allocates_no_buffer() -> Fallible<()> {
    pin(2)?;
    let (data, mut state) =
        (Dataset::digits()?.train.into_loader(BATCH)?.shuffle(0), State::new(WIDTHS, 0)?);
    let mut allocations_after_epoch = || {
        run_epoch(&mut state, &data, &Ranks::alone(), &ProgressBar::hidden())?;
        current::stats().map(|stats| stats.allocations)
    };
    assert_eq!(allocations_after_epoch()?, allocations_after_epoch()?);
    Ok(())
}

#[test]
fn on_opencl_the_digits_are_learnt_and_a_step_moves_only_its_batch() -> Fallible<()> {
    if !has_opencl() {
        return Ok(());
    }
    let report = report(&["--device", "opencl:0"])?;
    assert!(accuracy_in(&report)? >= 95.0 && report.contains("compiling kernels"), "{report}");
    let mut state = State::new(WIDTHS, 0)?;
    let mut after_a_step = || {
        step(
            &mut state,
            &Blob::from_vec([8, 64], vec![0.5f32; 512])?,
            &Blob::from_vec([8], vec![1u8; 8])?,
        )?;
        current::stats()
    };
    let (cold, warm) = (after_a_step()?, after_a_step()?);
    assert_eq!(warm.bytes_uploaded - cold.bytes_uploaded, 512 * 4 + 8);
    assert_eq!(
        (warm.bytes_downloaded, warm.allocations),
        (cold.bytes_downloaded, cold.allocations)
    );
    Ok(())
}

#[test]
fn twenty_steps_follow_pytorch_and_so_do_those_written_by_hand() -> Fallible<()> {
    pin(2)?;
    let (data, mut state) = (Dataset::digits()?.train, State::new(WIDTHS, 0)?);
    let mut by_hand = by_hand::Mlp::new(WIDTHS, DType::F32)?;
    for (parameter, (_, blob)) in by_hand.parameters().zip(state.model.named_mut()) {
        for (index, weight) in (0u32..).zip(parameter.value.as_mut_slice::<f32>()?) {
            *weight = (0.1 * f64::from(index * index).sin()) as f32;
        }
        assign(blob, parameter.value.expr().t())?;
    }
    let losses = include_str!("fixtures/losses.txt").lines().skip(1);
    assert_eq!(losses.clone().count(), 20);
    for (start, expected) in (0..).step_by(64).zip(losses) {
        let rows = |all: &Blob| all.slice(0, start..start + 64)?.to_blob();
        let (x, labels) = (rows(&data.images)?, rows(&data.labels)?);
        for loss in [step(&mut state, &x, &labels)?.item()?, by_hand.step(&x, &labels)?.item()?] {
            assert!((loss - expected.parse::<f64>()?).abs() < 1e-4, "{loss}, not {expected}");
        }
    }
    Ok(())
}

#[test]
fn a_resumed_run_has_the_bits_of_an_unbroken_one() -> Fallible<()> {
    let folder = tempfile::tempdir()?;
    let paths = ["unbroken", "resumed"].map(|name| folder.path().join(name));
    let run = |which: usize, more: &[&str]| {
        report(&[&["--checkpoint", paths[which].to_str().unwrap()], more].concat())
    };
    let unbroken = run(0, &["--epochs", "3", "--seed", "7"])?;
    run(1, &["--epochs", "1", "--seed", "7"])?;
    let resumed = run(1, &["--epochs", "3", "--threads", "1"])?;
    assert!(resumed.contains("resuming after epoch 1") && !resumed.contains("epoch   1"));
    assert!(fs::read(&paths[0])? == fs::read(&paths[1])?);

    let finished = run(1, &["--epochs", "2"])?;
    assert_eq!(accuracy_in(&finished)?, accuracy_in(&unbroken)?);
    assert!(run(1, &["--seed", "8"]).unwrap_err().to_string().contains("trained with seed 7"));
    assert!(fs::read(&paths[0])? == fs::read(&paths[1])?);
    Ok(())
}

#[test]
fn a_checkpoint_of_version_1_resumes() -> Fallible<()> {
    let file = tempfile::NamedTempFile::new()?;
    let stored = include_bytes!("fixtures/version-1.safetensors");
    fs::write(&file, stored)?;
    pin(1)?;
    let (mut state, mut report) = (State::new([2, 3, 3, 2], 0)?, Vec::new());
    state.resume_or_start(file.path(), None, &mut report)?;
    assert!(String::from_utf8(report)?.contains("does not record which data"));
    assert_eq!((state.epoch, state.adam.steps()?, current::rng_state()?), (4, 48, [7, 1000]));
    assert_eq!(state.adam.named().last().unwrap().1.as_slice::<f32>()?, [17.0, 17.5]);

    let before = blobmath::io::load_safetensors(file.path())?;
    assert!(state.model.named()[0].1.t().eq(&before["layer1.weight"]).all(..).item()? == 1.0);
    state.save(file.path())?;
    let after = blobmath::io::load_safetensors(file.path())?;
    for (name, blob) in &before {
        assert!(after[name].shape() == blob.shape() && after[name].eq(blob).all(..).item()? == 1.0);
    }
    Ok(())
}

#[test]
fn a_checkpoint_refuses_other_data_of_the_same_size() -> Fallible<()> {
    let folder = tempfile::tempdir()?;
    let (data, path) = (folder.path().to_str().unwrap(), folder.path().join("run"));
    let run = || report(&["--epochs", "1", "--data", data, "--checkpoint", path.to_str().unwrap()]);
    write_folder(folder.path())?;
    run()?;
    let saved = fs::read(&path)?;
    for (name, content) in [
        ("train-labels-idx1-ubyte", idx_file(&[3], &[0, 1, 2])),
        ("train-images-idx3-ubyte.gz", idx_file(&[3, 1, 2], &[0, 50, 100, 150, 200, 26])),
    ] {
        fs::write(folder.path().join(name), content)?;
        assert!(run().unwrap_err().to_string().contains("other images or labels"));
        write_folder(folder.path())?;
    }
    assert!(fs::read(&path)? == saved && run()?.contains("resuming after epoch 1\n"));
    Ok(())
}

#[test]
fn training_goes_on_and_saves_after_its_output_pipe_has_closed() -> Fallible<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run.safetensors");
    let arguments = ["train", "--epochs", "2", "--checkpoint", path.to_str().unwrap()];
    let (reader, writer) = io::pipe()?;
    drop(reader);
    train(&Options::try_parse_from(arguments)?, &Ranks::alone(), &mut Report(writer))?;
    assert!(report(&arguments[1..])?.contains("resuming after epoch 2"));
    Ok(())
}

#[test]
fn without_mpi_a_launch_of_several_processes_is_refused() {
    let launch = |name: &str, size: &str| {
        ranks::require_one_process(|asked| (asked == name).then(|| size.into()))
    };
    for name in ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"] {
        let refusal = launch(name, "2").unwrap_err().to_string();
        assert!(refusal.contains(name) && refusal.contains("--features mpi"), "{refusal}");
        assert!(launch(name, "1").is_ok() && launch(name, "").is_ok());
    }
    assert!(launch("SLURM_NTASKS", "8").is_ok());
}

#[test]
fn an_empty_variable_counts_as_unset() -> Fallible<()> {
    // The test reruns itself in a child process with the variables set, and this branch is that child.
    if env::var_os("BLOBMATH_THREADS").is_some_and(|value| value.is_empty()) {
        let options = Options::read(["train"]);
        assert_eq!((options.device, options.threads), (Device::cpu(), None));
        return Ok(());
    }
    let mut copy = std::process::Command::new(env::current_exe()?);
    copy.arg("an_empty_variable").envs([("BLOBMATH_THREADS", ""), ("BLOBMATH_DEVICE", "")]);
    assert!(String::from_utf8(copy.output()?.stdout)?.contains("1 passed"));
    Ok(())
}

#[test]
fn a_file_that_is_not_this_runs_checkpoint_is_named_and_kept() -> Fallible<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("precious");
    let other_model = include_bytes!("fixtures/version-1.safetensors");
    let holding = |name: &str| -> Fallible<Vec<u8>> {
        blobmath::io::save_safetensors(&path, [(name, [2u64])])?;
        Ok(fs::read(&path)?)
    };
    for (content, cause) in [
        (other_model.to_vec(), "layer1.weight is f32 (2,3), but this run needs f32 (64,256)"),
        (other_model[..other_model.len() - 1].into(), "is cut short"),
        (holding("weights")?, "is not a checkpoint"),
        (holding("version")?, "its version is 2"),
    ] {
        fs::write(&path, &content)?;
        let message = report(&["--checkpoint", path.to_str().unwrap()]).unwrap_err().to_string();
        assert!(message.contains("precious") && message.contains(cause), "{message}");
        assert!(fs::read(&path)? == content);
    }
    Ok(())
}

fn idx_file(shape: &[u32], values: &[u8]) -> Vec<u8> {
    let extents = shape.iter().flat_map(|extent| extent.to_be_bytes());
    [0, 0, 8, shape.len() as u8].into_iter().chain(extents).chain(values.iter().copied()).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Writes a small data set. Its files cover the names and the compression that MNIST is found with.
fn write_folder(folder: &Path) -> io::Result<()> {
    fs::write(
        folder.join("train-images-idx3-ubyte.gz"),
        gzip(&idx_file(&[3, 1, 2], &[0, 50, 100, 150, 200, 25])),
    )?;
    fs::write(folder.join("train-labels-idx1-ubyte"), idx_file(&[3], &[0, 2, 1]))?;
    fs::write(folder.join("t10k-images.idx3-ubyte"), idx_file(&[1, 1, 2], &[100, 200]))?;
    fs::write(folder.join("t10k-labels-idx1-ubyte.gz"), idx_file(&[1], &[2]))
}

#[test]
fn a_folder_of_idx_files_is_read() -> Fallible<()> {
    let folder = tempfile::tempdir()?;
    write_folder(folder.path())?;
    let Dataset { train, test, classes, .. } = Dataset::from_folder(folder.path())?;
    assert_eq!(train.images.as_slice::<f32>()?, [0.0, 0.25, 0.5, 0.75, 1.0, 0.125]);
    assert_eq!(
        (train.labels.as_slice::<u8>()?, test.images.as_slice::<f32>()?, classes),
        (&[0, 2, 1][..], &[0.5, 1.0][..], 3)
    );
    assert!(
        report(&["--epochs", "1", "--data", folder.path().to_str().unwrap()])?
            .contains("3 training and 1 test")
    );
    Ok(())
}

#[test]
fn a_bad_file_is_named() -> Fallible<()> {
    let (images, labels) = ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte");
    let whole = gzip(&idx_file(&[3, 1, 2], &[1; 6]));
    let mut damaged = whole.clone();
    damaged[whole.len() - 6] ^= 1;
    let cases = [
        (labels, None, "is missing"),
        (labels, Some(vec![]), "is cut short"),
        (labels, Some(idx_file(&[3], &[0, 2])), "is cut short"),
        (labels, Some(idx_file(&[3], &[0, 2, 1, 1])), "holds more values"),
        (labels, Some(idx_file(&[2], &[0, 2])), "one label for each image"),
        (labels, Some(idx_file(&[3], &[0, 1, 1])), "has the label 2"),
        (labels, Some(b"<html>Not found</html>".into()), "is not an idx file"),
        (labels, Some(vec![0, 0, 0x0d, 1, 0, 0, 0, 0]), "must hold unsigned bytes"),
        (images, Some(whole[..whole.len() - 3].into()), "is cut short"),
        (images, Some(damaged), "cannot be read"),
        (images, Some(idx_file(&[u32::MAX; 3], &[1])), "is cut short"),
        (images, Some(idx_file(&[3], &[0, 2, 1])), "holds no images"),
        (images, Some(idx_file(&[3, 2, 1], &[1; 6])), "different sizes"),
    ];
    for (name, content, cause) in cases {
        let folder = tempfile::tempdir()?;
        write_folder(folder.path())?;
        let path = folder.path().join(name);
        content.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes))?;
        let message = Dataset::from_folder(folder.path()).err().ok_or(cause)?.to_string();
        assert!(message.contains(name) && message.contains(cause), "{message}");
    }
    Ok(())
}
