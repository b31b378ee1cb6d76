//! Parses PTX into statements, with names resolved. It knows no instruction: each is an opcode and operands.

mod body;
mod lexer;
mod lines;

use std::collections::HashMap;

use lexer::{Lexer, Token};
pub use lines::Lines;

use crate::Error;

/// A state space that a variable can be declared in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    Parameter,
    /// `.local`, and the `.param` variables of a call.
    Local,
    /// `.global` and `.const`, both read-only here.
    Constant,
    Shared,
    DynamicShared,
}

#[derive(Clone, Debug)]
pub enum Operand<'a> {
    /// An index into [`Source::register_bits`].
    Register(usize),
    /// A variable, as its offset in its state space.
    Variable(Home, u32),
    /// A special register, a function or `_`.
    Name(&'a str),
    /// An integer, or the bits of a float.
    Bits(u64),
    Decimal(f64),
    /// `!p`
    Not(Box<Self>),
    /// `{a, b}`, `(a, b)` or `a|b`
    List(Vec<Self>),
    /// `[base + offset]`, or `[base, {coordinates}]`
    Address {
        base: Box<Self>,
        offset: u64,
        coordinates: Vec<Self>,
    },
}

impl Operand<'_> {
    /// Calls `visit` with each register in it.
    pub fn registers(&self, visit: &mut impl FnMut(usize)) {
        match self {
            Self::Register(register) => visit(*register),
            Self::Not(inner) => inner.registers(visit),
            Self::List(items) => items.iter().for_each(|item| item.registers(visit)),
            Self::Address { base, coordinates, .. } => {
                base.registers(visit);
                coordinates.iter().for_each(|item| item.registers(visit));
            }
            _ => {}
        }
    }
}

pub struct Statement<'a> {
    pub line: u32,
    /// The number of `.loc` lines before it.
    pub locs: usize,
    pub guard: Option<Operand<'a>>,
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
    /// The statements that it can branch to.
    pub targets: Vec<usize>,
}

/// What a module declares, apart from its instructions.
#[derive(Default)]
pub struct Header {
    pub name: String,
    /// Such as `sm_90a`.
    pub target: String,
    pub parameter_bytes: u32,
    pub local_bytes: u32,
    pub static_shared_bytes: u32,
    /// The bytes of the `.global` and `.const` variables.
    pub constants: Vec<u8>,
    pub max_threads: Option<u32>,
    pub min_blocks_per_sm: Option<u32>,
    pub required_block: Option<[u32; 3]>,
    pub required_cluster: Option<[u32; 3]>,
}

#[derive(Default)]
pub struct Source<'a> {
    pub header: Header,
    pub lines: Lines,
    /// The bits of each register; a predicate has one.
    pub register_bits: Vec<u8>,
    pub statements: Vec<Statement<'a>>,
}

/// The names that one pair of braces, or the module, declares.
#[derive(Default)]
struct Scope<'a> {
    parent: Option<usize>,
    names: HashMap<&'a str, Operand<'a>>,
    /// `%r<9>`: the first register and the count.
    ranges: HashMap<&'a str, (usize, usize)>,
    labels: HashMap<&'a str, usize>,
    branch_tables: HashMap<&'a str, Vec<&'a str>>,
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    source: Source<'a>,
    scopes: Vec<Scope<'a>>,
    scope: usize,
}

/// No state space of a kernel comes near this size.
const MAX_SPACE: u64 = 1 << 26;

pub fn parse(text: &str) -> Result<Source<'_>, Error> {
    let (lexer, scopes) = (Lexer::new(text), vec![Scope::default()]);
    let mut parser = Parser { lexer, source: Source::default(), scopes, scope: 0 };
    while parser.lexer.peek() != Token::End {
        parser.item()?;
    }
    if parser.source.header.name.is_empty() {
        return Err(parser.lexer.error("the module has no `.entry`".into()));
    }
    Ok(parser.source)
}

/// The size in bytes of a type such as `b32`.
fn type_bytes(name: &str) -> Option<u64> {
    match name {
        "b8" | "u8" | "s8" => Some(1),
        "b16" | "u16" | "s16" | "f16" | "bf16" => Some(2),
        "b32" | "u32" | "s32" | "f32" | "f16x2" | "bf16x2" => Some(4),
        "b64" | "u64" | "s64" | "f64" => Some(8),
        _ => None,
    }
}

impl<'a> Parser<'a> {
    fn item(&mut self) -> Result<(), Error> {
        let line = self.lexer.line();
        let Token::Directive(directive) = self.lexer.peek() else {
            return Err(self.lexer.unexpected("a directive"));
        };
        self.lexer.take();
        match directive {
            "version" | "address_size" => self.lexer.skip_line(line),
            "target" => {
                self.source.header.target = self.lexer.word()?.to_owned();
                self.lexer.skip_line(line);
            }
            "file" => self.source.lines.file(&mut self.lexer, line)?,
            "visible" | "extern" | "weak" => {}
            "section" | "func" | "pragma" => self.lexer.skip_item(),
            "global" | "const" => self.declaration(Home::Constant)?,
            "shared" => self.declaration(Home::Shared)?,
            "entry" if self.source.header.name.is_empty() => self.entry()?,
            "entry" => return Err(Error::Ptx { line, message: "the module has a second `.entry`".into() }),
            _ => return Err(Error::Ptx { line, message: format!("unknown directive `.{directive}`") }),
        }
        Ok(())
    }

    fn entry(&mut self) -> Result<(), Error> {
        self.source.header.name = self.lexer.word()?.to_owned();
        if self.lexer.accept(b'(') {
            while !self.lexer.accept(b')') {
                self.variable(Home::Parameter)?;
                self.lexer.accept(b',');
            }
        }
        while let Token::Directive(directive) = self.lexer.peek() {
            self.lexer.take();
            let mut sides = [1; 3];
            for side in &mut sides {
                if let Token::Number(_) = self.lexer.peek() {
                    *side = self.lexer.count()?;
                    self.lexer.accept(b',');
                }
            }
            let header = &mut self.source.header;
            match directive {
                "maxntid" => header.max_threads = Some(sides.into_iter().fold(1, u32::saturating_mul)),
                "reqntid" => header.required_block = Some(sides),
                "reqnctapercluster" => header.required_cluster = Some(sides),
                "minnctapersm" => header.min_blocks_per_sm = Some(sides[0]),
                "maxnreg" | "explicitcluster" | "maxclusterrank" => {}
                _ => return Err(self.lexer.error(format!("unknown directive `.{directive}`"))),
            }
        }
        self.body()
    }

    fn declaration(&mut self, home: Home) -> Result<(), Error> {
        self.variable(home)?;
        self.lexer.expect(b';')
    }

    /// Reads a variable's attributes, name, length and initialiser, and gives it a place in `home`.
    fn variable(&mut self, home: Home) -> Result<(), Error> {
        let (mut element, mut align, mut pointee) = (1, 1, false);
        while let Token::Directive(attribute) = self.lexer.peek() {
            self.lexer.take();
            match attribute {
                "align" if pointee => _ = self.lexer.count()?,
                "align" => align = self.lexer.count()?.into(),
                "ptr" => pointee = true,
                "param" | "global" | "shared" | "const" | "local" => {}
                _ => {
                    let unknown = || self.lexer.error(format!("unknown attribute `.{attribute}`"));
                    element = type_bytes(attribute).ok_or_else(unknown)?;
                }
            }
        }
        let name = self.lexer.word()?;
        let mut count = 1;
        if self.lexer.accept(b'[') {
            count = if self.lexer.peek() == Token::Mark(b']') { 0 } else { self.lexer.count()?.into() };
            self.lexer.expect(b']')?;
        }
        let initial = self.initialiser(element as usize)?;

        let header = &mut self.source.header;
        let mut constant_bytes = header.constants.len() as u32;
        let used = match home {
            Home::Parameter => &mut header.parameter_bytes,
            Home::Local => &mut header.local_bytes,
            Home::Constant => &mut constant_bytes,
            Home::Shared | Home::DynamicShared => &mut header.static_shared_bytes,
        };
        let offset = u64::from(*used).next_multiple_of(align.max(element));
        let end = offset + (count * element).max(initial.len() as u64);
        if end > MAX_SPACE {
            return Err(self.lexer.error(format!("`{name}` is too large")));
        }
        *used = end as u32;
        if home == Home::Constant {
            header.constants.resize(end as usize, 0);
            header.constants[offset as usize..][..initial.len()].copy_from_slice(&initial);
        }
        let variable = match (home, count) {
            (Home::Shared, 0) => Operand::Variable(Home::DynamicShared, 0),
            _ => Operand::Variable(home, offset as u32),
        };
        self.scopes[self.scope].names.insert(name, variable);
        Ok(())
    }

    fn initialiser(&mut self, element: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        if self.lexer.accept(b'=') {
            while self.lexer.peek() != Token::Mark(b';') {
                match self.lexer.peek() {
                    Token::Mark(b'{' | b'}' | b',') => _ = self.lexer.take(),
                    Token::Number(_) | Token::Mark(b'-') => {
                        bytes.extend(&self.lexer.integer()?.to_le_bytes()[..element]);
                    }
                    // Addresses, as in the data of panic messages, stay null: following one is reported.
                    Token::Word(_) | Token::Mark(b'(') => {
                        bytes.resize(
                            bytes.len() + element * usize::from(self.lexer.peek() != Token::Mark(b'(')),
                            0,
                        );
                        while !matches!(self.lexer.peek(), Token::Mark(b',' | b'}' | b';') | Token::End) {
                            self.lexer.take();
                        }
                    }
                    _ => return Err(self.lexer.unexpected("an initial value")),
                }
            }
        }
        Ok(bytes)
    }
}
