//! Loading and saving, with files that are good, bad and large.
#![cfg(feature = "io")]

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use blobmath::{DType::*, ErrorKind::*, *};
use tempfile::TempDir;

use crate::common::*;

const FORMATS: [&str; 3] = ["npy", "npz", "safetensors"];

fn save(path: &Path, blob: impl AsView) -> Result<()> {
    match path.extension().unwrap().to_str().unwrap() {
        "npy" => io::save_npy(path, blob),
        "npz" => io::save_npz(path, [("x", blob)]),
        _ => io::save_safetensors(path, [("x", blob)]),
    }
}

fn load(path: &Path) -> Result<Blob> {
    let only = |blobs: BTreeMap<String, Blob>| blobs.into_values().next().unwrap_or_else(|| m(U8));
    match path.extension().unwrap().to_str().unwrap() {
        "npy" => io::load_npy(path),
        "npz" => io::load_npz(path).map(only),
        _ => io::load_safetensors(path).map(only),
    }
}

fn for_each_format(body: impl Fn(&Path) -> Result<()>) -> Result<()> {
    let folder = TempDir::new().unwrap();
    FORMATS.iter().try_for_each(|format| body(&folder.path().join(format!("data.{format}"))))
}

fn loading(format: &str, content: impl AsRef<[u8]>) -> Result<Blob> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join(format!("data.{format}"));
    fs::write(&path, content).unwrap();
    load(&path)
}

fn npy(header: &str, data: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

pub fn safetensors(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn names_in(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_view_is_saved_in_logical_order() {
    on_present_devices(|| {
        let (x, large) = ((&m(F32) * 1).eval()?, noise([1100, 500], F32));
        for_each_format(|path| {
            for view in [x.t(), x.view().step(1, -2)?, x.view().broadcast([2, 2, 3])?, large.t()] {
                save(path, &view)?;
                let loaded = load(path)?;
                assert!(
                    loaded.shape() == view.shape()
                        && loaded.as_slice::<f32>()? == view.to_vec::<f32>()?
                );
            }
            Ok(())
        })
    });
}

#[test]
fn headers_load_as_other_writers_spell_them() -> Result<()> {
    for header in [
        "{'descr': '<u2', 'fortran_order': False, 'shape': (1L, 2L), }      \n",
        "{\"shape\":(1,2,),\"fortran_order\":True,\"descr\":\"=u2\"}\r\n",
        " { u'descr' : 'u2' ,\n\t'fortran_order' : False , 'shape' : ( 1 , 2 ) }\0\0",
    ] {
        let loaded = loading("npy", npy(header, &[1, 0, 2, 1]))?;
        assert!(loaded.shape() == [1, 2] && loaded.as_slice::<u16>()? == [1, 258], "{header}");
    }
    let bools = npy("{'descr': '|b1', 'fortran_order': False, 'shape': (3,)}", &[0, 1, 255]);
    assert_values(loading("npy", bools)?, [0, 1, 1]);
    Ok(())
}

#[test]
fn a_wrong_file_is_named_with_its_cause() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
    for format in FORMATS {
        let file = &format!("data.{format}")[..];
        assert_error(loading(format, pointer), Format, &[file, "Git LFS pointer", "git lfs pull"]);
        assert_error(loading(format, "\n<!DOCTYPE html>"), Format, &[file, "web page"]);
        assert_error(loading(format, ""), Format, &[file, "is empty"]);
        assert_error(loading(format, "x,y\n1,2\n3,4\n"), Format, &[file]);
        assert_error(
            loading(format, b"\x80\x04\x95\x05\0\0\0\0\0\0\0"),
            Unsupported,
            &[file, "pickle"],
        );
        assert_error(load(Path::new(&format!("absent/{file}"))), Io, &[file, "cannot be read"]);
    }
    assert_error(io::load_npy("."), Io, &["not a regular file"]);
    assert_error(loading("npz", npy("{}", &[])), Format, &["use `load_npy`"]);
    assert_error(loading("npy", safetensors("{}", &[])), Format, &["use `load_safetensors`"]);
}

#[test]
fn an_inconsistent_header_is_refused_before_anything_is_allocated() {
    let shaped = |shape: &str| {
        npy(&format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}"), &[0; 8])
    };
    let tensor = |shape: &str, offsets: &str| {
        safetensors(
            &format!(r#"{{"x":{{"dtype":"F32","shape":{shape},"data_offsets":{offsets}}}}}"#),
            &[0; 8],
        )
    };
    let deep = format!("({}2)", "1,".repeat(32));
    let cases = [
        (
            "npy",
            shaped("(1000000000,)"),
            Format,
            "describes 4000000000 bytes of data, but 8 follow",
        ),
        ("npy", shaped("(18446744073709551615, 18446744073709551615, 9)"), Format, "cut short"),
        ("npy", shaped("(1,)"), Format, "has more than it should"),
        ("npy", shaped("(-2,)"), Format, "in place of an axis size"),
        ("npy", shaped("(2,), 'shape': (2,)"), Format, "twice"),
        ("npy", shaped(&"(".repeat(50_000)), Format, "in place of an axis size"),
        ("npy", shaped(&deep), ErrorKind::Shape, "the rank is 33"),
        ("npy", shaped(&format!("({}2)", "1,".repeat(30_000))), ErrorKind::Shape, "limit of 64"),
        ("npy", npy("{'descr': '<f4', 'shape': ()}", &[0; 4]), Format, "no \"fortran_order\""),
        (
            "npy",
            b"\x93NUMPY\x02\x00\xff\xff\xff\xff{".into(),
            Format,
            "header takes 4294967295 bytes",
        ),
        ("npy", b"\x93NUMPY\x04\x00".into(), Unsupported, "version is 4.0"),
        ("safetensors", tensor("[1000000000]", "[0,4000000000]"), Format, "cut short"),
        ("safetensors", tensor("[3]", "[0,8]"), Format, "header is not valid"),
        ("safetensors", tensor("[1]", "[4,8]"), Format, "invalid offset"),
        (
            "safetensors",
            b"\xff\xff\xff\x00\0\0\0\0{}".into(),
            Format,
            "header takes 16777215 bytes",
        ),
    ];
    on(&blobmath::Device::cpu(), 1, || {
        for (format, content, kind, cause) in cases {
            assert_error(loading(format, content), kind, &["data.", cause]);
        }
        assert_eq!(current::stats()?.allocations, 0);
        Ok(())
    });
}

#[test]
fn a_cut_file_is_refused_and_a_damaged_one_never_panics() -> Result<()> {
    for_each_format(|path| {
        save(path, m(I16))?;
        let (whole, format) =
            (fs::read(path).unwrap(), path.extension().unwrap().to_str().unwrap());
        for at in 0..whole.len() {
            assert_error(loading(format, &whole[..at]), Format, &["data."]);
            for flip in [1, 0x80, 0xff] {
                let mut damaged = whole.clone();
                damaged[at] ^= flip;
                // Only an archive has checksums.
                if let (Ok(loaded), "npz") = (loading(format, damaged), format) {
                    assert!(loaded.dtype() == I16 && bits(loaded) == bits(m(I16)), "byte {at}");
                }
            }
        }
        Ok(())
    })
}

#[test]
fn a_failed_save_leaves_the_old_file_and_nothing_else() -> Result<()> {
    for_each_format(|path| {
        save(path, [1, 2])?;
        let huge = View::from_slice([], &[0i64])?.broadcast([1 << (usize::BITS - 2)])?;
        assert_error(save(path, huge), ErrorKind::Shape, &["data.", "overflows"]);
        assert_error(
            io::save_npz(path, [("a", [1]), ("b\0", [2])]),
            Argument,
            &["not a valid name"],
        );
        assert_error(io::save_npz(path, [("a", [1]), ("a", [2])]), Argument, &["given twice"]);
        assert_error(
            io::save_safetensors(path, [("__metadata__", [1])]),
            Argument,
            &["reserves the name"],
        );
        assert_error(io::save_npy(path.join("x"), [1]), Io, &["cannot be written"]);
        assert_error(io::save_npy(path.parent().unwrap(), [1]), Io, &["not a regular file"]);
        assert_values(load(path)?, [1, 2]);
        assert_eq!(names_in(path.parent().unwrap()), [path]);
        fs::remove_file(path).unwrap();
        Ok(())
    })
}

#[test]
#[cfg(unix)]
fn a_save_keeps_links_and_permissions() -> Result<()> {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = TempDir::new().unwrap();
    let [link, target, plain] =
        ["link.npy", "target.npy", "plain"].map(|name| folder.path().join(name));
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    symlink("target.npy", &link).and_then(|()| fs::write(&plain, "")).unwrap();
    save(&link, [1])?;
    assert_eq!(mode(&target), mode(&plain));
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
    save(&link, [2])?;
    assert!(link.is_symlink() && mode(&target) == 0o640);
    assert_values(load(&target)?, [2]);
    Ok(())
}

#[cfg(target_os = "linux")]
mod in_another_process {
    use std::{
        env,
        process::{Command, Stdio},
    };

    use super::*;
    use crate::{environment::rerun, heap::status_bytes};

    #[test]
    #[ignore = "the other tests here run it"]
    fn save_a_gibibyte() -> Result<()> {
        save(
            env::var("FILE").unwrap().as_ref(),
            View::from_slice([], &[0u8])?.broadcast([1 << 30])?,
        )
    }

    #[test]
    fn a_kill_leaves_the_old_file_whole() -> Result<()> {
        for_each_format(|path| {
            save(path, [1, 2])?;
            let before = names_in(path.parent().unwrap());
            let mut command = Command::new(env::current_exe().unwrap());
            command.args(["--ignored", "save_a_gibibyte"]).env("FILE", path).stdout(Stdio::null());
            let mut child = command.spawn().unwrap();
            let is_growing = |new: &PathBuf| {
                !before.contains(new) && fs::metadata(new).is_ok_and(|it| it.len() > 0)
            };
            while !names_in(path.parent().unwrap()).iter().any(is_growing) {
                assert!(child.try_wait().unwrap().is_none(), "it ended before it was killed");
            }
            child.kill().and_then(|()| child.wait()).unwrap();
            assert_values(load(path)?, [1, 2]);
            Ok(())
        })
    }

    #[test]
    #[ignore = "the other tests here run it"]
    fn save_past_a_size_limit() -> Result<()> {
        for_each_format(|path| {
            save(path, [1, 2])?;
            for len in [3000, 9000, 1 << 20] {
                assert_error(save(path, vec![1u8; len]), Io, &["data.", "cannot be written"]);
            }
            assert_values(load(path)?, [1, 2]);
            assert_eq!(names_in(path.parent().unwrap()), [path]);
            fs::remove_file(path).unwrap();
            Ok(())
        })
    }

    #[test]
    fn a_full_disk_is_an_error_and_prints_nothing() {
        let limited = r#"trap '' XFSZ; ulimit -f 2; exec "$0" --ignored save_past_a_size_limit"#;
        let mut command = Command::new("sh");
        let output =
            command.args(["-c", limited]).arg(env::current_exe().unwrap()).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    }

    #[test]
    #[ignore = "the other tests here run it"]
    fn load_within_the_size_of_the_data() -> Result<()> {
        // Do not count the code pages that a load touches as its memory.
        let peak = || status_bytes("VmHWM").saturating_sub(status_bytes("RssFile"));
        let (before, bytes) = (peak(), load(env::var("FILE").unwrap().as_ref())?.len());
        assert!(bytes == 96 << 20 && peak() - before < bytes + (16 << 20), "{}", peak() - before);
        Ok(())
    }

    #[test]
    fn loading_peaks_at_about_the_size_of_the_data() -> Result<()> {
        let measure = |path: &Path| {
            rerun(&[("FILE", path.to_str().unwrap())], &["--ignored", "load_within_the_size"])
        };
        let data = vec![1u8; 96 << 20];
        for_each_format(|path| {
            save(path, &data)?;
            measure(path);
            if path.extension().unwrap() == "npy" {
                let header = "{'descr': '|u1', 'fortran_order': True, 'shape': (96, 1024, 1024)}";
                fs::write(path, npy(header, &data)).unwrap();
                measure(path);
            }
            Ok(())
        })
    }
}

#[test]
fn a_save_removes_what_a_killed_one_left_but_not_what_is_being_written() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let names = [".blobmath-killed.partial", ".blobmath-active.partial", "mine.partial"];
    let paths = names.map(|name| folder.path().join(name));
    paths.iter().for_each(|path| std::fs::write(path, "half").unwrap());
    let active = std::fs::File::open(&paths[1]).unwrap();
    active.lock().unwrap();
    io::save_npy(folder.path().join("new.npy"), [1.0])?;
    assert_eq!(paths.map(|path| path.exists()), [false, true, true]);
    Ok(())
}
