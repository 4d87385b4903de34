use std::collections::BTreeSet;

use super::all;
use crate::{
    case::{Case, Size},
    operands::{Given, Stored},
};

/// Public functions that the census leaves out: they compute no array, only check one, or delegate to another
/// operation.
const NO_WORK: [&str; 20] = [
    ".batch_norm_with_statistics",
    ".tracking",
    "compose",
    ".clone",
    ".dtype",
    ".eval",
    ".fmt",
    ".from",
    ".item",
    ".item_as",
    ".to_vec",
    ".shape",
    "check_grad",
    "keepdims",
    ".materialize",
    "materialize_all",
    "scan",
    "scan_reversed",
    "while_loop",
    "update_and_eval",
];

/// Reads the free functions and the methods of `Expr` from the list of public items. A method gets a leading dot.
fn public_operations() -> BTreeSet<String> {
    let name = |line: &str| {
        let path = line.strip_prefix("pub fn blobmath::")?;
        let (dot, rest) = match path.strip_prefix("Expr<") {
            Some(rest) => (".", rest.split_once(">::")?.1),
            None => ("", path),
        };
        let name = rest.split(['(', '<']).next()?;
        let is_function = match name.split_once("::") {
            Some(("linalg", name)) => {
                cfg!(feature = "linalg") && name.starts_with(char::is_lowercase)
            }
            Some(("fft", name)) => cfg!(feature = "fft") && name.starts_with(char::is_lowercase),
            Some(_) => false,
            None => name.starts_with(char::is_lowercase),
        };
        is_function.then(|| format!("{dot}{name}"))
    };
    include_str!("../../../../tests/api/items.txt").lines().filter_map(name).collect()
}

#[test]
fn every_public_operation_is_in_the_census() {
    let listed = all().into_iter().filter_map(|it| it.name.split(' ').next()).chain(NO_WORK);
    let (listed, public) = (listed.map(String::from).collect(), public_operations());
    let odd: Vec<_> = public.symmetric_difference(&listed).collect();
    assert!(
        odd.is_empty(),
        "these operations are missing from the census, or listed but not public: {odd:?}"
    );
}

#[test]
fn every_operation_runs_its_tiny_cases() {
    let (operations, mut met) = (all(), BTreeSet::new());
    let cases = (0..40 * operations.len() as u64).map(|number| Case::draw(&operations, 1, number));
    for case in cases.filter(|case| case.size == Size::Tiny) {
        let (stored, ours) = (Stored::all(&case).unwrap(), case.operation.ours);
        let given = Given::new(&case, &stored).unwrap();
        let outcome = ours.start(&given).and_then(|mut out| ours.run(&given, &mut out));
        assert!(outcome.is_ok(), "{case}: {outcome:?}");
        met.insert(case.operation.name);
    }
    assert_eq!(met.len(), operations.len());
}
