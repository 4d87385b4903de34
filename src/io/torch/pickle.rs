//! Reads a pickle as data, without executing anything. It recognises the few calls that PyTorch uses to describe
//! tensors and plain containers, and rejects any other call by name.
//!
//! Python's `pickletools` documents the opcodes. This reads the binary protocols 2 to 5.

use std::{collections::HashMap, io::BufRead};

use super::objects::{Id, Object, Objects, damaged};
use crate::{
    base::{Result, ensure, error},
    io::{
        limits::{Allowance, MAX_HEADER},
        reading::Reader,
    },
};

/// The maximum number of opcodes in a pickle. One tensor takes about 30.
const MAX_OPCODES: u64 = 1 << 23;
/// An estimate of the memory that one opcode can claim.
const OPCODE_BYTES: u64 = 64;
/// The maximum length in bytes of a module or class name.
const MAX_LINE: usize = 1 << 10;

/// Reads one pickle. Returns all its objects and the id of the root object.
pub fn read(reader: &mut Reader<impl BufRead>, allowance: &mut Allowance) -> Result<(Objects, Id)> {
    let mut machine = Machine {
        objects: Objects::default(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: HashMap::default(),
    };
    for _ in 0..MAX_OPCODES {
        allowance.memory(OPCODE_BYTES)?;
        match reader.array()? {
            [b'.'] => return machine.pop().map(|root| (machine.objects, root)),
            [opcode] => machine.step(opcode, reader, allowance)?,
        }
    }
    Err(error!(Format, "its pickle has more opcodes than the limit of {MAX_OPCODES}"))
}

struct Machine {
    objects: Objects,
    stack: Vec<Id>,
    /// The stack's height at each mark.
    marks: Vec<usize>,
    memo: HashMap<u32, Id>,
}

impl Machine {
    fn step(
        &mut self,
        opcode: u8,
        reader: &mut Reader<impl BufRead>,
        allowance: &mut Allowance,
    ) -> Result<()> {
        let mut sized = |reader: &mut Reader<_>, width: usize| {
            let len = number(reader, width)?;
            allowance.header(len)?;
            allowance.memory(len)?;
            reader.header(len, MAX_HEADER)
        };
        let text = |bytes: Vec<u8>| Object::Text(String::from_utf8_lossy(&bytes).into());
        let object = match opcode {
            b'N' => Object::None,
            0x88 | 0x89 => Object::Bool(opcode == 0x88),
            b'K' => Object::Int(number(reader, 1)? as i64),
            b'M' => Object::Int(number(reader, 2)? as i64),
            b'J' => Object::Int(i32::from_le_bytes(reader.array()?).into()),
            0x8a => long(&sized(reader, 1)?),
            0x8b => long(&sized(reader, 4)?),
            b'G' => Object::Float(f64::from_be_bytes(reader.array()?)),
            // The first opcode of each pair is a Python 2 string.
            b'U' | 0x8c => text(sized(reader, 1)?),
            b'T' | b'X' => text(sized(reader, 4)?),
            b'C' => sized(reader, 1).map(|_| Object::Other)?,
            b'B' => sized(reader, 4).map(|_| Object::Other)?,
            b')' | b']' | 0x8f => Object::List(Vec::new()),
            b'}' => Object::Dict(Vec::new()),
            b't' | 0x91 => Object::List(self.since_mark()?),
            0x85..=0x87 => Object::List(self.top(usize::from(opcode - 0x84))?),
            b'c' => Object::global(&line(reader)?, &line(reader)?)?,
            0x93 => {
                let [name, module] = [self.pop()?, self.pop()?];
                Object::global(self.objects.text(module)?, self.objects.text(name)?)?
            }
            b'Q' => self.pop().and_then(|id| self.objects.storage(id))?,
            b'R' => {
                let [arguments, function] = [self.pop()?, self.pop()?];
                self.objects.call(function, arguments, allowance)?
            }
            _ => return self.rearrange(opcode, reader),
        };
        self.stack.push(self.objects.add(object));
        Ok(())
    }

    /// Handles the opcodes that create no object.
    fn rearrange(&mut self, opcode: u8, reader: &mut Reader<impl BufRead>) -> Result<()> {
        match opcode {
            0x80 => _ = number(reader, 1)?,
            0x95 => _ = number(reader, 8)?,
            b'(' => self.marks.push(self.stack.len()),
            b'q' | b'r' | 0x94 => {
                let key = if opcode == 0x94 {
                    self.memo.len() as u64
                } else {
                    number(reader, if opcode == b'q' { 1 } else { 4 })?
                };
                self.memo.insert(key as u32, self.last()?);
            }
            b'h' | b'j' => {
                let key = number(reader, if opcode == b'h' { 1 } else { 4 })? as u32;
                self.stack.push(
                    *self
                        .memo
                        .get(&key)
                        .ok_or_else(|| damaged("it refers to an undefined object"))?,
                );
            }
            b'a' | b's' | b'e' | b'u' | 0x90 => {
                let items = match opcode {
                    b'a' => self.top(1)?,
                    b's' => self.top(2)?,
                    _ => self.since_mark()?,
                };
                let container = self.last()?;
                self.objects.extend(container, items, matches!(opcode, b's' | b'u'))?;
            }
            // A state dict stores its layers' versions as an attribute. They are not needed.
            b'b' => {
                let is_dict = self
                    .pop()
                    .and_then(|_| self.last())
                    .map(|it| matches!(self.objects[it], Object::Dict(_)))?;
                ensure!(
                    is_dict,
                    Unsupported,
                    "its pickle sets attributes of an object that is not a dict"
                );
            }
            _ => {
                return Err(error!(
                    Unsupported,
                    "its pickle has the opcode {opcode:#04x}, which no file of plain tensors has"
                ));
            }
        }
        Ok(())
    }

    fn last(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(|| damaged("its stack is empty"))
    }

    fn pop(&mut self) -> Result<Id> {
        self.last().inspect(|_| _ = self.stack.pop())
    }

    fn top(&mut self, count: usize) -> Result<Vec<Id>> {
        let start =
            self.stack.len().checked_sub(count).ok_or_else(|| damaged("its stack is empty"))?;
        Ok(self.stack.split_off(start))
    }

    fn since_mark(&mut self) -> Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.top(count.ok_or_else(|| damaged("a MARK opcode is missing"))?)
    }
}

/// Reads an unsigned little-endian integer of `width` bytes.
fn number(reader: &mut Reader<impl BufRead>, width: usize) -> Result<u64> {
    let mut bytes = [0; 8];
    reader.fill(&mut bytes[..width]).map(|()| u64::from_le_bytes(bytes))
}

/// Decodes a two's complement integer. An integer of more than 64 bits becomes `Object::Other`.
fn long(bytes: &[u8]) -> Object {
    let sign = bytes.last().map_or(0, |&top| i64::from(top.cast_signed()) >> 7);
    match bytes.len() {
        0..=8 => Object::Int(
            bytes.iter().rev().fold(sign, |number, &byte| number << 8 | i64::from(byte)),
        ),
        _ => Object::Other,
    }
}

fn line(reader: &mut Reader<impl BufRead>) -> Result<String> {
    let mut bytes = Vec::new();
    while bytes.len() < MAX_LINE {
        match reader.array()? {
            [b'\n'] => return Ok(String::from_utf8_lossy(&bytes).into()),
            [byte] => bytes.push(byte),
        }
    }
    Err(damaged("a module or class name is too long"))
}
