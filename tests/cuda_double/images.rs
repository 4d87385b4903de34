//! Parses the parts of a kernel image (cubin or PTX) that the driver reads.

use std::{ffi::CStr, slice};

use crate::setting;

/// The size of the kernel's arguments. It aborts if the first device could not run the image.
pub unsafe fn argument_size(image: *const u8) -> usize {
    let device = setting("DOUBLE_CAPABILITY", 90) as usize;
    // SAFETY: the caller gives a whole ELF file, or text with a NUL.
    unsafe {
        match *image {
            0x7f => of_cubin(image, device),
            _ => of_ptx(CStr::from_ptr(image.cast()).to_str().unwrap(), device),
        }
    }
}

fn of_ptx(text: &str, device: usize) -> usize {
    let number_after = |text: &str, start: &str| -> usize {
        let rest = text.split_once(start).expect("not PTX").1;
        rest[..rest.find(|c: char| !c.is_ascii_digit()).unwrap()].parse().unwrap()
    };
    let major = number_after(text, "release ");
    let release = 1000 * major + 10 * number_after(text, &format!("release {major}."));
    assert!(
        release <= setting("DOUBLE_DRIVER", 13_990) as usize,
        "the PTX is newer than the driver"
    );
    assert!(number_after(text, ".target sm_") <= device, "the PTX is for a later device");
    let parameters = text.split_once(".entry run(").unwrap().1.split_once(')').unwrap().0;
    8 * parameters.matches(".param .u64").count() + number_after(parameters, "[")
}

unsafe fn of_cubin(cubin: *const u8, device: usize) -> usize {
    // SAFETY: the caller gives a whole ELF file, whose own tables say what to read.
    let bytes = |at: usize, len: usize| unsafe { slice::from_raw_parts(cubin.add(at), len) };
    let number = |at, len| {
        bytes(at, len).iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
    };
    // The flags hold the capability, in their second byte from version 8 of the ABI on.
    let capability = number(0x30 + usize::from(number(8, 1) >= 8), 1);
    assert!(
        capability / 10 == device / 10 && capability <= device,
        "the cubin is for sm_{capability}"
    );
    let section = |index: usize| number(0x28, 8) + 64 * index;
    let names = number(section(number(0x3e, 2)) + 0x18, 8);
    let info = (0..number(0x3c, 2))
        .map(section)
        .find(|&at| bytes(names + number(at, 4), 13) == b".nv.info.run\0");
    // Each attribute is a format, a tag and a value. In format 4, the value is the length of the data that follows.
    let mut at = number(info.expect("the cubin has no kernel called run") + 0x18, 8);
    while number(at + 1, 1) != 0x19 {
        at += 4 + if number(at, 1) == 4 { number(at + 2, 2) } else { 0 };
    }
    number(at + 2, 2)
}
