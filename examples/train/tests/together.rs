//! Training on several ranks. These tests start their own binary under `mpiexec`.

use std::{
    env,
    io::{BufRead, BufReader},
    process::{self, Child, Command, Stdio},
};

use blobmath::collective::Team;

use super::*;

#[test]
#[ignore = "the other tests here run it"]
fn as_one_rank() -> Fallible<()> {
    // The ranks are dropped first, because the other ranks wait in that drop if this rank fails.
    let (team, ranks) = (Team::world()?, Ranks::of_the_job()?);
    println!("\nrank {} is process {}", ranks.rank(), process::id());
    let options =
        Options::try_parse_from(["train"].into_iter().chain(env::var("ARGUMENTS")?.lines()))?;
    let model = match ranks.rank() {
        0 => train(&options, &ranks, &mut io::stdout())?,
        _ => train(&options, &ranks, &mut io::sink())?,
    };
    println!("rank {} was on {}", ranks.rank(), current::device()?);
    for (_, parameter) in model.named() {
        let own = parameter.to_vec::<f32>()?;
        let mut all = vec![0f32; own.len() * team.size()];
        team.all_gather(&own, &mut all)?;
        assert!(all.iter().zip(own.iter().cycle()).all(|(x, y)| x.to_bits() == y.to_bits()));
    }
    Ok(())
}

fn start(ranks: usize, arguments: &[&str]) -> io::Result<Child> {
    Command::new("mpiexec")
        .args(["-n", &ranks.to_string()])
        .arg(env::current_exe()?)
        .args(["--ignored", "--nocapture", "as_one_rank"])
        .envs([("ARGUMENTS", &arguments.join("\n")[..]), ("POCL_DEVICES", "pthread pthread")])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
}

fn report_of(ranks: usize, arguments: &[&str]) -> Fallible<String> {
    let output = start(ranks, arguments)?.wait_with_output()?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    if output.status.success() { Ok(text) } else { Err(text.into()) }
}

fn assert_same_losses(got: &str, wanted: &str) {
    let losses = |report: &str| -> Vec<f64> {
        report
            .split("  loss ")
            .skip(1)
            .map(|rest| rest.split(' ').next().unwrap().parse().unwrap())
            .collect()
    };
    let (got, wanted) = (losses(got), losses(wanted));
    // Ranks add their gradients in another order. That can flip a ReLU, after which the runs drift apart.
    let tolerances = [1e-5, 1e-4, 1e-3];
    assert!(
        (1..=tolerances.len()).contains(&got.len())
            && got.len() == wanted.len()
            && got.iter().zip(&wanted).zip(tolerances).all(|((x, y), most)| (x - y).abs() < most),
        "{got:?}, not {wanted:?}"
    );
}

/// The last batch of the digits has 29 images, which neither 2 nor 3 divides.
#[test]
fn ranks_keep_the_same_weights_and_follow_one_process() -> Fallible<()> {
    let alone = report(&["--epochs", "3"])?;
    for ranks in [2, 3] {
        assert_same_losses(&report_of(ranks, &["--epochs", "3"])?, &alone);
    }
    Ok(())
}

#[test]
fn a_rank_may_get_no_image() -> Fallible<()> {
    let folder = tempfile::tempdir()?;
    write_folder(folder.path())?;
    let arguments = ["--epochs", "3", "--data", folder.path().to_str().unwrap()];
    assert_same_losses(&report_of(4, &arguments)?, &report(&arguments)?);
    Ok(())
}

#[test]
fn ranks_spread_over_the_devices_of_their_host() -> Fallible<()> {
    if !has_opencl() {
        return Ok(());
    }
    let together = report_of(2, &["--epochs", "1", "--device", "opencl"])?;
    // PoCL has been told to show two devices. Another driver may have one.
    let second = if together.contains("pthread") { "opencl:1" } else { "opencl:" };
    assert!(
        together.contains("rank 0 was on opencl:0")
            && together.contains(&format!("rank 1 was on {second}"))
    );
    assert_same_losses(&together, &report(&["--epochs", "1"])?);
    Ok(())
}

#[test]
fn a_killed_rank_ends_the_job_which_resumes_to_the_same_bits() -> Fallible<()> {
    let folder = tempfile::tempdir()?;
    let paths = ["killed", "unbroken"].map(|name| folder.path().join(name).display().to_string());
    let mut job = start(2, &["--epochs", "100000", "--checkpoint", &paths[0]])?;
    let (mut lines, mut victim) = (BufReader::new(job.stdout.take().unwrap()).lines(), None);
    let mut is_saved = false;
    while !(is_saved && victim.is_some()) {
        let line = lines.next().ok_or("the job has ended by itself")??;
        victim = victim.or(line.split_once("rank 1 is process ").map(|(_, id)| id.to_owned()));
        is_saved |= line.contains("  loss ");
    }
    Command::new("sh").args(["-c", &format!("kill -KILL {}", victim.unwrap())]).status()?;
    lines.for_each(drop);
    assert!(!job.wait()?.success());

    let done = blobmath::io::load_safetensors(&paths[0])?["epoch"].item()?;
    let epochs = (done + 1.0).to_string();
    let resumed = report_of(2, &["--epochs", &epochs, "--checkpoint", &paths[0]])?;
    assert!(done >= 1.0 && resumed.contains(&format!("resuming after epoch {done}")));
    report_of(2, &["--epochs", &epochs, "--checkpoint", &paths[1]])?;
    assert!(fs::read(&paths[0])? == fs::read(&paths[1])?);
    Ok(())
}

#[test]
fn an_error_on_one_rank_ends_them_all() {
    let message = report_of(2, &["--checkpoint", "absent/folder/file"]).unwrap_err().to_string();
    assert!(
        message.contains("cannot be written") && message.contains("rank 0 has left"),
        "{message}"
    );
}
