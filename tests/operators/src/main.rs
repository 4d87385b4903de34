//! Lets `check.py` call the public API. Each line of input is a call, `[name, arguments...]`, and each line of output is its answer.
//!
//! An expression travels as `{"at": n}`, its place in a list that the call `clear` empties.

mod arguments;
mod calls;

use std::io::{self, BufRead};

use arguments::Arguments;
use blobmath::{Expr, Result};
use serde_json::{Value, json};

fn main() -> io::Result<()> {
    let mut held = Vec::new();
    for line in io::stdin().lock().lines() {
        let request: Vec<Value> = serde_json::from_str(&line?)?;
        let name = request[0].as_str().expect("a call starts with its name");
        let answer = answer(name, &request[1..], &mut held);
        println!("{}", answer.unwrap_or_else(|error| json!({"error": error.to_string()})));
    }
    Ok(())
}

fn answer(name: &str, values: &[Value], held: &mut Vec<Expr<'static>>) -> Result<Value> {
    let mut arguments = Arguments { values: values.iter(), held };
    match name {
        "clear" => held.clear(),
        "read" => {
            let values =
                arguments.next::<Expr>().eval()?.cast(blobmath::DType::F64).to_vec::<f64>()?;
            return Ok(json!({"values": Vec::from_iter(values.iter().map(|it| it.to_bits()))}));
        }
        _ => {
            let mut described = Vec::new();
            for result in calls::call(name, &mut arguments)? {
                described.push(json!({"at": held.len(), "shape": result.shape()?[..], "dtype": result.dtype()?.to_string()}));
                held.push(result);
            }
            return Ok(json!({"arrays": described}));
        }
    }
    Ok(json!({}))
}
