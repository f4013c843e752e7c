//! The signature that the compiler notes for some functions, as text:
//! `sync func @f(%input0: tensor<?x4xf32> {iree.abi.name = "x"}) -> (%output0: i32)`.

use crate::vm::TensorType;

#[derive(Debug, Default, PartialEq)]
pub(super) struct Declaration {
    pub(super) inputs: Vec<Declared>,
    pub(super) outputs: Vec<Declared>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Declared {
    pub(super) name: Option<String>,
    pub(super) tensor: Option<TensorType>,
}

impl Declaration {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (inputs, rest) = list(text.split_once('(')?.1)?;
        let (outputs, _) = list(rest.split_once('(')?.1)?;
        Some(Self { inputs, outputs })
    }
}

/// Reads values up to the parenthesis that closes their list, and returns what follows it.
fn list(text: &str) -> Option<(Vec<Declared>, &str)> {
    let mut values = Vec::new();
    let mut start = 0;
    let mut depth = 0usize;
    let mut is_quoted = false;
    for (position, character) in text.char_indices() {
        match character {
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            ',' | ')' if depth == 0 => {
                values.extend(value(&text[start..position]));
                start = position + 1;
                if character == ')' {
                    return Some((values, &text[start..]));
                }
            }
            '>' if text[..position].ends_with('-') => {}
            '(' | '<' | '{' | '[' => depth += 1,
            ')' | '>' | '}' | ']' => depth = depth.checked_sub(1)?,
            _ => {}
        }
    }
    None
}

fn value(text: &str) -> Option<Declared> {
    let (name, rest) = text.trim().strip_prefix('%')?.split_once(": ")?;
    let number = name.strip_prefix("input").or(name.strip_prefix("output"));
    let is_made_up = number.is_some_and(|number| number.parse::<u32>().is_ok());
    let ty = rest.split_once(" {").map_or(rest, |(ty, _attributes)| ty);
    Some(Declared { name: (!is_made_up).then(|| name.to_owned()), tensor: tensor(ty) })
}

fn tensor(ty: &str) -> Option<TensorType> {
    let mut rest = ty.strip_prefix("tensor<")?.strip_suffix('>')?;
    let mut shape = Vec::new();
    while rest.starts_with(|first: char| first.is_ascii_digit() || first == '?') {
        let (size, after) = rest.split_once('x')?;
        shape.push(size.parse().ok());
        rest = after;
    }
    Some(TensorType { element: rest.parse().ok()?, shape })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_and_nested_types_do_not_split_a_value() {
        let text = r#"sync func @f(%ids: tensor<?x4xcomplex<f32>> {a = "), ", b = (i) -> (j)}, %input1: i32) -> (%output0: tensor<f16>)"#;
        let Declaration { inputs, outputs } = Declaration::parse(text).unwrap();
        let show = |Declared { name, tensor }| (name, tensor.map(|it| it.to_string()));
        assert_eq!(
            inputs.into_iter().chain(outputs).map(show).collect::<Vec<_>>(),
            [
                (Some("ids".into()), Some("?x4xcomplex<f32>".into())),
                (None, None),
                (None, Some("f16".into()))
            ]
        );
        assert!((0..text.len()).all(|len| Declaration::parse(&text[..len]).is_none()));
    }
}
