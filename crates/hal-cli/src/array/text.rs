//! Arrays as IREE's tools write them: `2x3xf32=[1 2 3][4 5 6]`.

use std::fmt::Write;
use std::io;

use anyhow::{Context, Result, bail, ensure};
use hal_vm::{ElementKind, ElementType};
use half::{bf16, f16};

use super::{Array, ArrayType};

/// Parses every element of an array, one that fills it, or none for zeros.
pub(crate) fn parse(ty: ArrayType, text: &str) -> Result<Array> {
    let is_separator = |c: char| c.is_whitespace() || ",[]()".contains(c);
    let words: Vec<_> = text.split(is_separator).filter(|word| !word.is_empty()).collect();
    if words.is_empty() {
        return Array::zeroed(ty);
    }
    match ty.element_size() {
        Some(size) => parse_numbers(ty.clone(), size, &words)
            .or_else(|error| parse_hex(&ty, size, &words).unwrap_or(Err(error))),
        None => parse_hex(&ty, 1, &words).unwrap_or_else(|| parse_packed(ty, &words)),
    }
}

/// Parses elements of `size` bytes.
fn parse_numbers(ty: ArrayType, size: usize, words: &[&str]) -> Result<Array> {
    let (number, per_element) = ty.components();
    let wanted = ty.byte_len()? / size * per_element;
    let given = words.len();
    ensure!(
        given == wanted || given == per_element,
        "{ty} takes {wanted} values, or {per_element} to fill it, but got {given}"
    );

    let mut values = Vec::new();
    for word in words {
        let value = parse_number(number, word);
        let value = value.with_context(|| format!("{word:?} is not a value of type {number}"))?;
        values.extend(&value.to_le_bytes()[..size / per_element]);
    }
    repeat(ty, &values)
}

/// Parses hexadecimal words of `size` bytes, which IREE's tools use for types that they cannot write
/// as numbers. `None` for other types or other words.
fn parse_hex(ty: &ArrayType, size: usize, words: &[&str]) -> Option<Result<Array>> {
    let has_numbers = !matches!(ty.element.kind(), ElementKind::Opaque | ElementKind::Complex)
        && matches!(ty.element.bits(), 8 | 16 | 32 | 64);
    let is_hex =
        |word: &&str| word.len() == 2 * size && word.bytes().all(|it| it.is_ascii_hexdigit());
    let is_whole = words.len() == 1 || words.len() * size == ty.byte_len().ok()?;
    (!has_numbers && is_whole && words.iter().all(is_hex)).then(|| {
        let digits = words.concat();
        let byte = |start| u8::from_str_radix(&digits[start..start + 2], 16);
        let bytes = (0..digits.len()).step_by(2).map(byte).collect::<Result<Vec<_>, _>>()?;
        repeat(ty.clone(), &bytes)
    })
}

/// Parses elements that share bytes, the first in the lowest bits.
fn parse_packed(ty: ArrayType, words: &[&str]) -> Result<Array> {
    let element = ty.element;
    let size = ty.byte_len()?;
    let wanted = ty.shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
    let given = words.len();
    ensure!(
        given == wanted || given == 1,
        "{ty} takes {wanted} values, {size} bytes in hexadecimal, or 1 to fill it, but got {given}"
    );
    let values = words.iter().map(|word| {
        let value = parse_number(element, word);
        value.with_context(|| format!("{word:?} is not a value of type {element}"))
    });
    let values = values.collect::<Result<Vec<_>>>()?;
    let bits = values
        .iter()
        .cycle()
        .take(wanted)
        .flat_map(|value| (0..element.bits()).map(move |bit| (value >> bit & 1) as u8));
    let mut array = Array::zeroed(ty)?;
    for (position, bit) in bits.enumerate() {
        array.bytes[position / 8] |= bit << (position % 8);
    }
    Ok(array)
}

/// An array that holds `bytes` over and over.
fn repeat(ty: ArrayType, bytes: &[u8]) -> Result<Array> {
    let mut array = Array::zeroed(ty)?;
    array.bytes.chunks_exact_mut(bytes.len()).for_each(|chunk| chunk.copy_from_slice(bytes));
    Ok(array)
}

/// The bits of `word` as a number of type `element`.
fn parse_number(element: ElementType, word: &str) -> Result<u128> {
    let bits = element.bits();
    ensure!(bits <= 64, "numbers of {bits} bits need a file");
    let signed_end = 1i128 << (bits - 1);
    let signed_min = -signed_end;
    let range = match element.kind() {
        ElementKind::Float => return parse_float(element, word).map(u128::from),
        ElementKind::Bool => match word.parse::<bool>() {
            Ok(value) => return Ok(value.into()),
            Err(_) => 0..2,
        },
        ElementKind::Signless => signed_min..2 * signed_end,
        ElementKind::Signed => signed_min..signed_end,
        ElementKind::Unsigned => 0..2 * signed_end,
        _ => bail!("elements of this type need a file"),
    };
    let value = match word.strip_prefix("0x").or(word.strip_prefix("0X")) {
        Some(digits) => i128::from_str_radix(digits, 16)?,
        None => word.parse()?,
    };
    ensure!(range.contains(&value), "the range is {} to {}", range.start, range.end - 1);
    Ok(value as u128)
}

fn parse_float(element: ElementType, word: &str) -> Result<u64> {
    let value: f64 = word.parse()?;
    let bits = match element {
        ElementType::F64 => value.to_bits(),
        ElementType::F32 => word.parse::<f32>()?.to_bits().into(),
        ElementType::F16 => f16::from_f64(value).to_bits().into(),
        ElementType::BF16 => bf16::from_f64(value).to_bits().into(),
        _ if element.to_f64(&[0]).is_some() => nearest_byte(element, value)?.into(),
        _ => bail!("elements of this type need a file"),
    };
    let stored = element.to_f64(&bits.to_le_bytes()[..element.bits() / 8]);
    let overflowed = stored.is_some_and(f64::is_infinite) && word.contains(char::is_numeric);
    ensure!(!overflowed, "it is too large");
    Ok(bits)
}

/// The 8-bit float that is nearest to `value`, with ties going to the even one.
fn nearest_byte(element: ElementType, value: f64) -> Result<u8> {
    let decode = |byte: u8| element.to_f64(&[byte]).unwrap_or(f64::NAN);
    let is_same =
        |other: f64| other.to_bits() == value.to_bits() || other.is_nan() && value.is_nan();
    if let Some(exact) = (0..=u8::MAX).find(|&byte| is_same(decode(byte))) {
        return Ok(exact);
    }
    let mut finite: Vec<_> = (0..=u8::MAX).filter(|&byte| decode(byte).is_finite()).collect();
    finite.sort_by(|&a, &b| decode(a).total_cmp(&decode(b)));
    let [least, .., below_most, most] = finite[..] else { bail!("it has no numbers") };
    let [least, below_most, most] = [least, below_most, most].map(decode);
    let half_step = (most - below_most) / 2.0;
    ensure!(
        value.abs() < most + half_step && (least < 0.0 || value > 0.0),
        "the range is {least:e} to {most:e}"
    );
    let distance = |byte: u8| (decode(byte) - value).abs();
    let has_other_sign = |byte: u8| decode(byte).is_sign_negative() != value.is_sign_negative();
    let tie = |byte: u8| (byte % 2, has_other_sign(byte));
    let nearest = finite
        .into_iter()
        .min_by(|&a, &b| distance(a).total_cmp(&distance(b)).then(tie(a).cmp(&tie(b))));
    nearest.context("it has no numbers")
}

/// Writes an array's type and at most `limit` of its elements, which `pieces` has in order.
pub(crate) fn write(
    out: &mut impl io::Write,
    ty: &ArrayType,
    pieces: impl IntoIterator<Item = Result<Vec<u8>>>,
    limit: usize,
) -> Result<()> {
    write!(out, "{ty}=")?;
    let (size, shape) = match ty.element_size() {
        Some(size) => (size, &ty.shape[..]),
        None => (1, &[][..]),
    };
    // How many of the dimensions after the first are at their start at `index`.
    let brackets = |index: usize| {
        let strides = shape.iter().skip(1).rev().scan(1, |stride, size| {
            *stride *= size;
            Some(*stride)
        });
        strides.take_while(|&stride| index.is_multiple_of(stride)).count()
    };
    let mut indices = 0..;
    for piece in pieces {
        for (element, index) in piece?.chunks_exact(size).zip(&mut indices) {
            if index == limit {
                return Ok(write!(out, "...")?);
            }
            let before = match brackets(index) {
                0 if index > 0 => " ".to_owned(),
                count => "[".repeat(count),
            };
            let after = "]".repeat(brackets(index + 1));
            write!(out, "{before}{}{after}", format_element(ty, element))?;
        }
    }
    Ok(())
}

/// Writes one element so that it parses back to the same value.
pub(super) fn format_element(ty: &ArrayType, bytes: &[u8]) -> String {
    match ty.components() {
        (number, 2) => {
            let (real, imaginary) = bytes.split_at(bytes.len() / 2);
            format!("({},{})", format_number(number, real), format_number(number, imaginary))
        }
        (number, _) => format_number(number, bytes),
    }
}

fn format_number(element: ElementType, bytes: &[u8]) -> String {
    if let Some(value) = element.to_f64(bytes) {
        let text =
            if bytes.len() < 8 { format!("{:?}", value as f32) } else { format!("{value:?}") };
        return text.trim_end_matches(".0").to_owned();
    }
    let unsigned = || bytes.iter().rfold(0u64, |value, &byte| value << 8 | u64::from(byte));
    match (element.kind(), element.bits()) {
        (ElementKind::Signless | ElementKind::Signed, bits @ (8 | 16 | 32 | 64)) => {
            ((unsigned() as i64) << (64 - bits) >> (64 - bits)).to_string()
        }
        (ElementKind::Unsigned | ElementKind::Bool, 8 | 16 | 32 | 64) => unsigned().to_string(),
        _ => bytes.iter().fold(String::new(), |mut hex, byte| {
            let _ = write!(hex, "{byte:02X}");
            hex
        }),
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(crate) fn array(text: &str) -> Result<Array> {
        let (ty, elements) = text.split_once('=').unwrap();
        parse(ty.parse()?, elements)
    }

    /// Each element is a piece of its own.
    fn format(array: &Array, limit: usize) -> String {
        let pieces = array.bytes.chunks(array.ty.element_size().unwrap_or(1));
        let mut text = Vec::new();
        write(&mut text, &array.ty, pieces.map(|piece| Ok(piece.to_vec())), limit).unwrap();
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn elements_get_their_types_bits() {
        let cases: [(&str, &[u8]); 20] = [
            ("2x2xi8=[[1 -2], [0xff 4]]", &[1, 254, 255, 4]),
            ("3xui16=258", &[2, 1, 2, 1, 2, 1]),
            ("2xsi16=", &[0; 4]),
            ("3xi1=true 0 1", &[1, 0, 1]),
            ("f16=1.5", &[0x00, 0x3e]),
            ("bf16=-inf", &[0x80, 0xff]),
            ("f32=1e0", &[0, 0, 0x80, 0x3f]),
            ("cf64=(1,-2)", &[0, 0, 0x80, 0x3f, 0, 0, 0, 0xc0]),
            ("0x3xf32=7", &[]),
            ("5xf8E4M3FN=0.5 -1.5 448 0.3 -0.0001", &[0x30, 0xbc, 0x7e, 0x2a, 0x80]),
            ("3xf8E4M3FN=17 19 nan", &[0x58, 0x5a, 0x7f]),
            ("2xf8E5M2=-inf 57344", &[0xfc, 0x7b]),
            ("3xf8E4M3FNUZ=-0 240 nan", &[0, 0x7f, 0x80]),
            ("2xf8E8M0FNU=1 0.26", &[127, 125]),
            ("4xi4=21 f3", &[0x21, 0xf3]),
            ("4xi4=1 2 3 -1", &[0x21, 0xf3]),
            ("5xui2=3", &[0xff, 0x03]),
            ("8xi2=e4", &[0xe4, 0xe4]),
            ("2x*16=0102 0a0B", &[1, 2, 10, 11]),
            ("cf64=0000803f000000c0", &[0, 0, 0x80, 0x3f, 0, 0, 0, 0xc0]),
        ];
        for (text, bytes) in cases {
            assert_eq!(array(text).unwrap().bytes, bytes, "{text}");
        }
    }

    #[test]
    fn arrays_print_as_they_are_written() {
        for text in [
            "f64=0.1",
            "5xf32=0.1 -0 1e-30 inf NaN",
            "2x2xi64=[-9223372036854775808 0][1 2]",
            "2x1x2xui8=[[255 2]][[3 4]]",
            "2x0xf32=",
            "3xf8E5M2=0.25 -inf NaN",
            "4xi4=21 F3",
        ] {
            assert_eq!(format(&array(text).unwrap(), 100), text);
        }
        assert_eq!(format(&array("2x2xi8=7").unwrap(), 3), "2x2xi8=[7 7][7...");
    }

    #[test]
    fn bad_text_is_refused_with_its_cause() {
        for (text, cause) in [
            ("2x2xf32=1 2 3", "takes 4 values, or 1 to fill it, but got 3"),
            ("i32=1.5", r#""1.5" is not a value of type i32"#),
            ("si8=128", "the range is -128 to 127"),
            ("ui8=-1", "the range is 0 to 255"),
            ("i1=2", "the range is 0 to 1"),
            ("f16=70000", "too large"),
            ("?x2xf32=1", r#""?" is not a dimension's size"#),
            ("4xi4=1 2 3", "takes 4 values, 2 bytes in hexadecimal, or 1 to fill it"),
            ("2xsi4=1 8", "the range is -8 to 7"),
            ("f8E4M3FN=1000", "the range is -4.48e2 to 4.48e2"),
            ("f8E4M3FN=inf", "the range is"),
            ("f8E8M0FNU=-1", "the range is"),
            ("i8=ff", "is not a value of type i8"),
            ("100000000x100000000xf32=1", "no memory"),
        ] {
            let message = format!("{:#}", array(text).unwrap_err());
            assert!(message.contains(cause), "{text}: {message}");
        }
    }
}
