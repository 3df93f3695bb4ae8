//! This file reads and writes field tables, such as headers and arguments. Tables are read one
//! level at a time, so that nesting costs no stack.

use std::borrow::Cow;

use super::primitives::{Malformed, Reader, put_length_prefixed, put_short_string};

/// A `Value` is a field's type letter and its encoded bytes, without any length prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Value<'a> {
    pub kind: u8,
    pub data: Cow<'a, [u8]>,
}

/// A `Table` keeps its fields in their order on the wire. Lookups by name ignore letter case.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Table<'a>(pub Vec<(&'a [u8], Value<'a>)>);

impl<'a> Value<'a> {
    pub fn text(text: impl Into<Cow<'a, [u8]>>) -> Self {
        Self::new(b'S', text)
    }

    /// Encodes a signed integer in 32 bits if it fits, and otherwise in 64.
    pub fn integer(number: i64) -> Self {
        i32::try_from(number).map_or_else(|_| number.into(), Self::from)
    }

    pub fn array(items: &[Value<'_>]) -> Self {
        let mut data = Vec::new();
        items.iter().for_each(|item| item.put(&mut data));
        Self::new(b'A', data)
    }

    pub fn table(table: &Table<'_>) -> Self {
        let mut data = Vec::new();
        table.put_fields(&mut data);
        Self::new(b'F', data)
    }

    pub fn new(kind: u8, data: impl Into<Cow<'a, [u8]>>) -> Self {
        Self {
            kind,
            data: data.into(),
        }
    }

    pub fn is_null(&self) -> bool {
        self.kind == b'V'
    }

    /// Returns the content of a string or of a byte array.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        matches!(self.kind, b'S' | b'x').then_some(&self.data)
    }

    pub fn as_str(&self) -> Option<&str> {
        str::from_utf8(self.as_bytes()?).ok()
    }

    pub fn as_integer(&self) -> Option<i64> {
        Some(match self.kind {
            b'b' => i8::from_be_bytes(self.fixed()?).into(),
            b'B' => u8::from_be_bytes(self.fixed()?).into(),
            b's' | b'U' => i16::from_be_bytes(self.fixed()?).into(),
            b'u' => u16::from_be_bytes(self.fixed()?).into(),
            b'I' => i32::from_be_bytes(self.fixed()?).into(),
            b'i' => u32::from_be_bytes(self.fixed()?).into(),
            b'l' | b'L' => i64::from_be_bytes(self.fixed()?),
            _ => return None,
        })
    }

    /// Returns the value of a float, a double or a decimal.
    pub fn as_fraction(&self) -> Option<f64> {
        Some(match self.kind {
            b'f' => f32::from_be_bytes(self.fixed()?).into(),
            b'd' => f64::from_be_bytes(self.fixed()?),
            b'D' => {
                let [scale, digits @ ..] = self.fixed::<5>()?;
                f64::from(i32::from_be_bytes(digits)) / 10f64.powi(scale.into())
            }
            _ => return None,
        })
    }

    /// Returns a timestamp's seconds since the Unix epoch.
    pub fn as_timestamp(&self) -> Option<u64> {
        self.fixed()
            .filter(|_| self.kind == b'T')
            .map(u64::from_be_bytes)
    }

    pub fn as_table(&self) -> Option<Table<'_>> {
        (self.kind == b'F').then(|| Table::parse(&self.data).ok())?
    }

    pub fn as_array(&self) -> Option<Vec<Value<'_>>> {
        let mut reader = (self.kind == b'A').then_some(Reader(&self.data))?;
        std::iter::from_fn(|| (!reader.0.is_empty()).then(|| Value::parse(&mut reader).ok()))
            .collect()
    }

    /// Returns true if RabbitMQ can read this value to its full depth. RabbitMQ closes a connection
    /// that sends a value that it cannot read.
    pub fn is_readable_by_broker(&self) -> bool {
        // This stack has a reader for each enclosing table or array, and `true` for a table.
        let mut open = Vec::new();
        let mut value = Value::new(self.kind, &*self.data);
        loop {
            match (value.kind, &value.data) {
                (kind @ (b'F' | b'A'), &Cow::Borrowed(data)) => {
                    open.push((Reader(data), kind == b'F'));
                }
                (b'U', _) => return false,
                _ if value.as_fraction().is_some_and(|it| !it.is_finite()) => return false,
                _ => {}
            }
            while open.pop_if(|(reader, _)| reader.0.is_empty()).is_some() {}
            let Some((reader, has_names)) = open.last_mut() else {
                return true;
            };
            if *has_names && reader.short_string().is_err() {
                return false;
            }
            let Ok(next) = Value::parse(reader) else {
                return false;
            };
            value = next;
        }
    }

    pub fn into_owned(self) -> Value<'static> {
        Value::new(self.kind, self.data.into_owned())
    }

    fn fixed<const N: usize>(&self) -> Option<[u8; N]> {
        (*self.data).try_into().ok()
    }

    fn parse(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        let kind = reader.u8()?;
        let data = match kind {
            b'V' => &[],
            b't' | b'b' | b'B' => reader.take(1)?,
            b's' | b'u' | b'U' => reader.take(2)?,
            b'I' | b'i' | b'f' => reader.take(4)?,
            b'D' => reader.take(5)?,
            b'l' | b'L' | b'd' | b'T' => reader.take(8)?,
            b'S' | b'x' | b'A' | b'F' => reader.long_string()?,
            _ => return Err(Malformed("a field of an unknown type")),
        };
        Ok(Self::new(kind, data))
    }

    fn put(&self, out: &mut Vec<u8>) {
        out.push(self.kind);
        match self.kind {
            b'S' | b'x' | b'A' | b'F' => {
                put_length_prefixed(out, |out| out.extend_from_slice(&self.data))
            }
            _ => out.extend_from_slice(&self.data),
        }
    }
}

impl From<bool> for Value<'_> {
    fn from(value: bool) -> Self {
        Self::new(b't', vec![value.into()])
    }
}

impl From<i32> for Value<'_> {
    fn from(number: i32) -> Self {
        Self::new(b'I', number.to_be_bytes().to_vec())
    }
}

impl From<i64> for Value<'_> {
    fn from(number: i64) -> Self {
        Self::new(b'l', number.to_be_bytes().to_vec())
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::text(text.as_bytes())
    }
}

impl<'a> FromIterator<(&'a str, Value<'a>)> for Table<'a> {
    fn from_iter<I: IntoIterator<Item = (&'a str, Value<'a>)>>(fields: I) -> Self {
        let fields = fields.into_iter();
        Self(fields.map(|(name, it)| (name.as_bytes(), it)).collect())
    }
}

impl<'a> Table<'a> {
    /// Reads the fields of a table. `fields` does not include the table's length prefix.
    pub fn parse(fields: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(fields);
        let mut table = Vec::with_capacity(8);
        while !reader.0.is_empty() {
            table.push((reader.short_string()?, Value::parse(&mut reader)?));
        }
        Ok(Self(table))
    }

    /// Returns every value that has this name. A null value counts as absent.
    pub fn all(&self, name: &str) -> impl Iterator<Item = &Value<'a>> {
        self.0
            .iter()
            .filter(|(key, value)| key.eq_ignore_ascii_case(name.as_bytes()) && !value.is_null())
            .map(|(_, value)| value)
    }

    pub fn get(&self, name: &str) -> Option<&Value<'a>> {
        self.all(name).next()
    }

    /// Looks a name up as the broker does, with letter case significant.
    pub fn get_exact(&self, name: &str) -> Option<&Value<'a>> {
        let (_, value) = self.0.iter().find(|(key, _)| *key == name.as_bytes())?;
        Some(value)
    }

    pub fn remove(&mut self, name: &str) {
        self.0
            .retain(|(key, _)| !key.eq_ignore_ascii_case(name.as_bytes()));
    }

    pub fn set(&mut self, name: &'a str, value: Value<'a>) {
        self.remove(name);
        self.0.push((name.as_bytes(), value));
    }

    /// Writes the table with its length prefix.
    pub fn put(&self, out: &mut Vec<u8>) {
        put_length_prefixed(out, |out| self.put_fields(out));
    }

    fn put_fields(&self, out: &mut Vec<u8>) {
        for (name, value) in &self.0 {
            put_short_string(out, name);
            value.put(out);
        }
    }
}
