//! This file converts JSON to the values of a field table.

use serde_json::{Map, Value as Json};

use super::SHORT_STRING_MAX;
use super::field_table::{Table, Value};

impl<'a> Value<'a> {
    /// Converts a JSON value. An integer takes 32 bits if it fits, and a fraction is a double.
    pub fn from_json(json: &'a Json) -> Result<Self, String> {
        Ok(match json {
            Json::Null => Self::new(b'V', b""),
            Json::Bool(value) => (*value).into(),
            Json::String(text) => text.as_str().into(),
            Json::Number(number) => match (number.as_i64(), number.as_f64()) {
                (Some(integer), _) => Self::integer(integer),
                (None, Some(fraction)) if number.is_f64() => {
                    Self::new(b'd', fraction.to_be_bytes().to_vec())
                }
                _ => return Err(format!("{number} does not fit 64 bits: send it as text")),
            },
            Json::Array(items) => {
                let items: Result<Vec<_>, _> = items.iter().map(Self::from_json).collect();
                Self::array(&items?)
            }
            Json::Object(fields) => Self::table(&Table::from_json(fields)?),
        })
    }
}

impl<'a> Table<'a> {
    pub fn from_json(fields: &'a Map<String, Json>) -> Result<Self, String> {
        let field = |(name, json): (&'a String, &'a Json)| match name.len() {
            0..=SHORT_STRING_MAX => Ok((name.as_str(), Value::from_json(json)?)),
            _ => Err(format!("a name is longer than {SHORT_STRING_MAX} bytes")),
        };
        fields.iter().map(field).collect()
    }
}
