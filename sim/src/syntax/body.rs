//! The body of a kernel: scopes, registers, labels and instructions.

use super::lexer::Token;
use super::{Home, Operand, Parser, Scope, Statement, type_bytes};
use crate::Error;

const MAX_REGISTERS: usize = 1 << 22;
/// Operands nest no deeper than coordinates within an address.
const MAX_DEPTH: u32 = 4;

impl<'a> Parser<'a> {
    pub(super) fn body(&mut self) -> Result<(), Error> {
        let mut statement_scopes = Vec::new();
        if self.lexer.peek() != Token::Mark(b'{') {
            return Err(self.lexer.unexpected("`{`"));
        }
        loop {
            let line = self.lexer.line();
            if self.lexer.accept(b'{') {
                self.scopes.push(Scope { parent: Some(self.scope), ..Scope::default() });
                self.scope = self.scopes.len() - 1;
            } else if self.lexer.accept(b'}') {
                self.scope = self.scopes[self.scope].parent.unwrap_or(0);
                if self.scope == 0 {
                    return self.resolve_branches(&statement_scopes);
                }
            } else if let Token::Directive(directive) = self.lexer.peek() {
                self.lexer.take();
                self.directive(directive, line)?;
            } else if !self.lexer.accept(b';') {
                self.label_or_instruction(line)?;
                statement_scopes.resize(self.source.statements.len(), self.scope);
            }
        }
    }

    fn directive(&mut self, directive: &str, line: u32) -> Result<(), Error> {
        match directive {
            "reg" => self.registers(),
            "loc" => self.source.lines.loc(&mut self.lexer, line),
            "local" | "param" => self.declaration(Home::Local),
            "shared" => self.declaration(Home::Shared),
            "pragma" => {
                self.lexer.skip_item();
                Ok(())
            }
            _ => Err(Error::Ptx { line, message: format!("unknown directive `.{directive}`") }),
        }
    }

    fn registers(&mut self) -> Result<(), Error> {
        let bits = match self.lexer.peek() {
            Token::Directive("pred") => Some(1),
            Token::Directive(name) => type_bytes(name).map(|bytes| bytes as u8 * 8),
            _ => None,
        };
        let bits = bits.ok_or_else(|| self.lexer.unexpected("a register type"))?;
        self.lexer.take();
        loop {
            let (name, first) = (self.lexer.word()?, self.source.register_bits.len());
            let mut count = 1;
            if self.lexer.accept(b'<') {
                count = self.lexer.count()? as usize;
                self.lexer.expect(b'>')?;
                self.scopes[self.scope].ranges.insert(name, (first, count));
            } else {
                self.scopes[self.scope].names.insert(name, Operand::Register(first));
            }
            if first + count > MAX_REGISTERS {
                return Err(self.lexer.error("too many registers".into()));
            }
            self.source.register_bits.resize(first + count, bits);
            if !self.lexer.accept(b',') {
                return self.lexer.expect(b';');
            }
        }
    }

    fn label_or_instruction(&mut self, line: u32) -> Result<(), Error> {
        let guard = if self.lexer.accept(b'@') { Some(self.operand(0)?) } else { None };
        let opcode = self.lexer.word()?;
        if self.lexer.accept(b':') {
            return self.label(opcode);
        }
        let operands = self.operands(b';', 0)?;
        let locs = self.source.lines.count();
        self.source.statements.push(Statement { line, locs, guard, opcode, operands, targets: Vec::new() });
        Ok(())
    }

    fn label(&mut self, name: &'a str) -> Result<(), Error> {
        let scope = &mut self.scopes[self.scope];
        if self.lexer.peek() == Token::Directive("branchtargets") {
            self.lexer.take();
            let table = scope.branch_tables.entry(name).or_default();
            while !self.lexer.accept(b';') {
                table.push(self.lexer.word()?);
                self.lexer.accept(b',');
            }
        } else if scope.labels.insert(name, self.source.statements.len()).is_some() {
            return Err(self.lexer.error(format!("the label `{name}` is defined twice")));
        }
        Ok(())
    }

    /// Reads operands up to and including the mark `close`.
    fn operands(&mut self, close: u8, depth: u32) -> Result<Vec<Operand<'a>>, Error> {
        let mut operands = Vec::new();
        while !self.lexer.accept(close) {
            if !operands.is_empty() {
                self.lexer.expect(b',')?;
            }
            let first = self.operand(depth)?;
            let paired = self.lexer.accept(b'|');
            operands.push(if paired { Operand::List(vec![first, self.operand(depth)?]) } else { first });
        }
        Ok(operands)
    }

    fn operand(&mut self, depth: u32) -> Result<Operand<'a>, Error> {
        match self.lexer.peek() {
            _ if depth > MAX_DEPTH => Err(self.lexer.error("operands nest too deeply".into())),
            Token::Number(_) | Token::Mark(b'-') => self.number(),
            Token::Word(name) => {
                self.lexer.take();
                Ok(self.resolve(name))
            }
            _ if self.lexer.accept(b'!') => Ok(Operand::Not(Box::new(self.operand(depth + 1)?))),
            _ if self.lexer.accept(b'{') => Ok(Operand::List(self.operands(b'}', depth + 1)?)),
            _ if self.lexer.accept(b'(') => Ok(Operand::List(self.operands(b')', depth + 1)?)),
            _ if self.lexer.accept(b'[') => self.address(depth + 1),
            _ => Err(self.lexer.unexpected("an operand")),
        }
    }

    fn number(&mut self) -> Result<Operand<'a>, Error> {
        let negative = self.lexer.accept(b'-');
        if let Token::Number(text) = self.lexer.peek()
            && text.contains('.')
        {
            let value: f64 = text.parse().map_err(|_| self.lexer.unexpected("a number"))?;
            self.lexer.take();
            return Ok(Operand::Decimal(if negative { -value } else { value }));
        }
        let value = self.lexer.integer()?;
        Ok(Operand::Bits(if negative { value.wrapping_neg() } else { value }))
    }

    fn address(&mut self, depth: u32) -> Result<Operand<'a>, Error> {
        let base = Box::new(self.operand(depth)?);
        let (mut offset, mut coordinates) = (0u64, Vec::new());
        while self.lexer.accept(b'+') || self.lexer.peek() == Token::Mark(b'-') {
            offset = offset.wrapping_add(self.lexer.integer()?);
        }
        if self.lexer.accept(b',') {
            self.lexer.expect(b'{')?;
            coordinates = self.operands(b'}', depth)?;
        }
        self.lexer.expect(b']')?;
        Ok(Operand::Address { base, offset, coordinates })
    }

    /// `scope` and those around it, innermost first.
    fn enclosing(&self, scope: usize) -> impl Iterator<Item = &Scope<'a>> {
        std::iter::successors(Some(&self.scopes[scope]), |scope| Some(&self.scopes[scope.parent?]))
    }

    fn resolve(&self, name: &'a str) -> Operand<'a> {
        let (prefix, digits) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        let in_range = |scope: &Scope<'a>| {
            let (index, &(first, count)) = (digits.parse::<usize>().ok()?, scope.ranges.get(prefix)?);
            (index < count).then(|| Operand::Register(first + index))
        };
        self.enclosing(self.scope)
            .find_map(|scope| scope.names.get(name).cloned().or_else(|| in_range(scope)))
            .unwrap_or(Operand::Name(name))
    }

    fn resolve_branches(&mut self, statement_scopes: &[usize]) -> Result<(), Error> {
        for (index, &scope) in statement_scopes.iter().enumerate() {
            let statement = &self.source.statements[index];
            let labels = match (statement.opcode, statement.operands.last()) {
                ("bra" | "bra.uni", Some(Operand::Name(label))) => Some(vec![*label]),
                ("brx.idx" | "brx.idx.uni", Some(Operand::Name(table))) => {
                    self.enclosing(scope).find_map(|scope| scope.branch_tables.get(table).cloned())
                }
                _ => continue,
            };
            let find = |label| self.enclosing(scope).find_map(|scope| scope.labels.get(label).copied());
            let targets = labels.and_then(|labels| labels.into_iter().map(find).collect());
            let missing = Error::Ptx { line: statement.line, message: "a branch to an unknown label".into() };
            self.source.statements[index].targets = targets.ok_or(missing)?;
        }
        Ok(())
    }
}
