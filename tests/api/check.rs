//! Compares the crate's public items with `items.txt`. `tests/api/run` gives it rustdoc's JSON.

use std::{collections::BTreeSet, env, error::Error, fs, process::ExitCode};

use serde_json::Value;

const LIST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/items.txt");

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let json = env::args().nth(1).ok_or("give the path of rustdoc's JSON")?;
    let present = public_items(&json)?;
    if env::args().any(|argument| argument == "--update") {
        fs::write(LIST, present.iter().flat_map(|item| [item, "\n"]).collect::<String>())?;
    }
    let listed: BTreeSet<String> = fs::read_to_string(LIST)?.lines().map(String::from).collect();

    let gone = listed.difference(&present).map(|item| {
        format!("is gone or has changed; tell CHANGELOG.md, and pass --update: {item}")
    });
    let new = present
        .difference(&listed)
        .map(|item| format!("is new; if users need it, pass --update: {item}"));
    let bare = functions_without_example(&serde_json::from_slice(&fs::read(&json)?)?);
    let faults = Vec::from_iter(gone.chain(new).chain(bare));
    faults.iter().for_each(|fault| eprintln!("{fault}"));
    println!("{} public items, {} faults", present.len(), faults.len());
    Ok(if faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn public_items(json: &str) -> Result<BTreeSet<String>, Box<dyn Error>> {
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    // Leave out negative impls, on which no program can rely, and unstable traits, which no program can name.
    let is_promise = |item: &String| {
        [" !", "::Freeze ", "::UnsafeUnpin ", "::StructuralPartialEq "]
            .iter()
            .all(|it| !item.contains(it))
    };
    Ok(api.items().map(ToString::to_string).filter(is_promise).collect())
}

/// Lists the public functions without a runnable example. Trait methods share their trait's example, and methods of
/// blobs and views may refer to the `Expr` method's.
fn functions_without_example(docs: &Value) -> Vec<String> {
    let items = docs["index"].as_object().into_iter().flat_map(|index| index.values());
    let lacks_one = |item: &&Value| {
        let text = item["docs"].as_str().unwrap_or_default();
        let runs = text.lines().filter(|line| line.trim() == "```").count() >= 2
            || text.starts_with("See [`Expr::");
        item["visibility"] == "public" && item["inner"]["function"].is_object() && !runs
    };
    let describe = |item: &Value| {
        format!("has no runnable example: {} in {}", item["name"], item["span"]["filename"])
    };
    items.filter(lacks_one).map(describe).collect()
}
