//! Splits PTX text into tokens.

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token<'a> {
    /// A name or an opcode, with any dotted modifiers.
    Word(&'a str),
    /// One dotted word, without its dot.
    Directive(&'a str),
    Number(&'a str),
    /// A string, without its quotes.
    Text(&'a str),
    Mark(u8),
    End,
}

pub struct Lexer<'a> {
    rest: &'a str,
    rest_line: u32,
    next: Token<'a>,
    /// The line of `next`.
    line: u32,
}

fn is_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%')
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut lexer = Self { rest: text, rest_line: 1, next: Token::End, line: 1 };
        lexer.take();
        lexer
    }

    pub fn peek(&self) -> Token<'a> {
        self.next
    }

    /// The line of the next token.
    pub fn line(&self) -> u32 {
        self.line
    }

    pub fn take(&mut self) -> Token<'a> {
        self.skip_blanks();
        self.line = self.rest_line;
        let token = self.scan();
        std::mem::replace(&mut self.next, token)
    }

    /// Takes the next token if it is this mark.
    pub fn accept(&mut self, mark: u8) -> bool {
        let found = self.next == Token::Mark(mark);
        if found {
            self.take();
        }
        found
    }

    pub fn expect(&mut self, mark: u8) -> Result<(), Error> {
        if self.accept(mark) { Ok(()) } else { Err(self.unexpected(&format!("`{}`", mark as char))) }
    }

    pub fn word(&mut self) -> Result<&'a str, Error> {
        let Token::Word(word) = self.next else { return Err(self.unexpected("a name")) };
        self.take();
        Ok(word)
    }

    /// An integer, or the bits of a float in hexadecimal form, with an optional minus sign.
    pub fn integer(&mut self) -> Result<u64, Error> {
        let negative = self.accept(b'-');
        let Token::Number(text) = self.next else { return Err(self.unexpected("a number")) };
        let text = text.trim_end_matches('U');
        let (digits, radix) = match text.as_bytes() {
            [b'0', b'x' | b'X' | b'f' | b'F' | b'd' | b'D', ..] => (&text[2..], 16),
            [b'0', b'b' | b'B', ..] => (&text[2..], 2),
            [b'0', ..] => (text, 8),
            _ => (text, 10),
        };
        let value = u64::from_str_radix(digits, radix).map_err(|_| self.unexpected("an integer"))?;
        self.take();
        Ok(if negative { value.wrapping_neg() } else { value })
    }

    /// An integer that counts something.
    pub fn count(&mut self) -> Result<u32, Error> {
        u32::try_from(self.integer()?).map_err(|_| self.error("a count is out of range".into()))
    }

    /// Skips the tokens that are left on `line`.
    pub fn skip_line(&mut self, line: u32) {
        while self.line == line && self.next != Token::End {
            self.take();
        }
    }

    /// Skips past the next `;`, or past a `{ }` block if that comes first.
    pub fn skip_item(&mut self) {
        let mut depth = 0;
        loop {
            match self.take() {
                Token::Mark(b'{') => depth += 1,
                Token::Mark(b'}') if depth > 1 => depth -= 1,
                Token::Mark(b';') if depth > 0 => {}
                Token::Mark(b'}' | b';') | Token::End => return,
                _ => {}
            }
        }
    }

    pub fn error(&self, message: String) -> Error {
        Error::Ptx { line: self.line, message }
    }

    pub fn unexpected(&self, wanted: &str) -> Error {
        let found = match self.next {
            Token::Word(text) | Token::Number(text) | Token::Text(text) => format!("`{text}`"),
            Token::Directive(name) => format!("`.{name}`"),
            Token::Mark(mark) => format!("`{}`", mark.escape_ascii()),
            Token::End => "the end".into(),
        };
        self.error(format!("expected {wanted}, found {found}"))
    }

    fn advance(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.rest = rest;
        taken
    }

    fn skip_blanks(&mut self) {
        loop {
            let len = match self.rest.as_bytes() {
                [b'/', b'/', ..] => self.rest.find('\n').unwrap_or(self.rest.len()),
                [b'/', b'*', ..] => self.rest.find("*/").map_or(self.rest.len(), |end| end + 2),
                [byte, ..] if byte.is_ascii_whitespace() => 1,
                _ => return,
            };
            self.rest_line += self.advance(len).bytes().filter(|&byte| byte == b'\n').count() as u32;
        }
    }

    fn scan(&mut self) -> Token<'a> {
        let bytes = self.rest.as_bytes();
        let Some(first) = self.rest.chars().next() else { return Token::End };
        let mut len = first.len_utf8();
        match bytes[0] {
            b'"' => {
                let inner = self.rest[1..].find('"').unwrap_or(bytes.len() - 1);
                Token::Text(&self.advance(bytes.len().min(inner + 2))[1..=inner])
            }
            b'.' => {
                len += bytes[1..].iter().take_while(|&&byte| is_name(byte)).count();
                Token::Directive(&self.advance(len)[1..])
            }
            byte if is_name(byte) => {
                loop {
                    match bytes[len..] {
                        [b':', b':', ..] => len += 2,
                        [byte, ..] if is_name(byte) || byte == b'.' => len += 1,
                        _ => break,
                    }
                }
                let text = self.advance(len);
                if byte.is_ascii_digit() { Token::Number(text) } else { Token::Word(text) }
            }
            mark => {
                self.advance(len);
                Token::Mark(mark)
            }
        }
    }
}
