//! NumPy's `.npy` files: a magic string, a version, a Python dictionary, then the elements.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hal_vm::{ElementKind, ElementType};

use super::{Array, ArrayType, Source};

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";
const ALIGNMENT: usize = 64;
/// NumPy itself refuses more than 10,000 bytes.
const MAX_HEADER: u32 = 1 << 20;

/// The types that NumPy shares with IREE: the code that NumPy writes, then others that it reads.
const TYPES: [(&str, &[&str], ElementType); 14] = [
    ("b1", &["?", "bool"], ElementType::BOOL),
    ("i1", &["b", "int8"], ElementType::I8),
    ("i2", &["h", "int16"], ElementType::I16),
    ("i4", &["i", "int32"], ElementType::I32),
    ("i8", &["q", "int64"], ElementType::I64),
    ("u1", &["B", "uint8"], ElementType::U8),
    ("u2", &["H", "uint16"], ElementType::U16),
    ("u4", &["I", "uint32"], ElementType::U32),
    ("u8", &["Q", "uint64"], ElementType::U64),
    ("f2", &["e", "float16"], ElementType::F16),
    ("f4", &["f", "float32"], ElementType::F32),
    ("f8", &["d", "float64"], ElementType::F64),
    ("c8", &["F", "complex64"], ElementType::COMPLEX64),
    ("c16", &["D", "complex128"], ElementType::COMPLEX128),
];

/// Whether `path` ends in `.npy`, in any case.
pub(crate) fn has_extension(path: &Path) -> bool {
    path.extension().is_some_and(|end| end.eq_ignore_ascii_case("npy"))
}

/// Consumes the first array in `file`, which may hold several.
pub(crate) fn take(file: &mut impl Source) -> Result<Array> {
    let header = &take_header(file)?;
    let descr = field(header, "descr")?;
    let code = descr.trim_start_matches('u').trim_matches(['\'', '"']);
    let Some(element) = element_type(code.strip_prefix(['<', '>', '|', '=']).unwrap_or(code))
    else {
        bail!("NumPy's type {descr} is not supported: only booleans and plain numbers are");
    };
    let shape = field(header, "shape")?;
    let sizes = shape.split(['(', ',', ')']).map(str::trim).filter(|size| !size.is_empty());
    // Python 2 wrote `3L`.
    let sizes = sizes.map(|size| size.trim_end_matches('L').parse()).collect::<Result<_, _>>();
    let shape = sizes.with_context(|| format!("bad shape {shape}"))?;

    let mut array = Array::take(ArrayType { shape, element }, file)?;
    if code.starts_with('>') {
        let width = array.ty.components().0.bits() / 8;
        array.bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse);
    }
    match field(header, "fortran_order")? {
        "False" => {}
        "True" => array = from_column_major(&array)?,
        other => bail!("bad fortran_order {other:?}"),
    }
    Ok(array)
}

fn element_type(code: &str) -> Option<ElementType> {
    match code {
        // ml_dtypes saves this one as a float, and its other types as plain bytes.
        "f1" => "f8E5M2".parse().ok(),
        "bfloat16" => Some(ElementType::BF16),
        _ if code.starts_with('V') => {
            format!("*{}", code[1..].parse::<u8>().ok()?.checked_mul(8)?).parse().ok()
        }
        _ => TYPES.iter().find(|it| it.0 == code || it.1.contains(&code)).map(|it| it.2),
    }
}

fn take_header(file: &mut impl Source) -> Result<String> {
    ensure!(file.left() > 0, "no array is left in the file");
    let magic = take_up_to(file, MAGIC.len() as u32)?;
    ensure!(!magic.starts_with(b"PK"), "this is an .npz archive; save each array with numpy.save");
    ensure!(magic == MAGIC, "not a .npy file");
    let width = match take_up_to(file, 2)?[..] {
        [1, 0] => 2,
        [2 | 3, 0] => 4,
        [major, minor] => bail!(".npy version {major}.{minor} is not supported"),
        _ => bail!("truncated .npy header"),
    };
    let mut size = [0; 4];
    file.read_exact(&mut size[..width]).context("truncated .npy header")?;
    let size = u32::from_le_bytes(size);
    ensure!(size <= MAX_HEADER, "a .npy header of {size} bytes is over the limit of {MAX_HEADER}");
    let header = take_up_to(file, size)?;
    ensure!(header.len() == size as usize, "truncated .npy header");
    Ok(String::from_utf8_lossy(&header).into_owned())
}

fn take_up_to(file: &mut impl Source, count: u32) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(count.into()).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The text of the value of `key` in the header's dictionary.
fn field<'a>(header: &'a str, key: &str) -> Result<&'a str> {
    let find = || {
        let value = header.split_once(key)?.1.split_once(':')?.1.trim_start();
        let end = match value.chars().next()? {
            '(' => value.find(')')? + 1,
            '[' => value.rfind(']')? + 1,
            _ => value.find([',', '}'])?,
        };
        Some(value[..end].trim_end())
    };
    find().with_context(|| format!("the .npy header has no {key}"))
}

/// The elements of an array whose first index varies fastest, with the last varying fastest.
fn from_column_major(array: &Array) -> Result<Array> {
    let size = array.ty.element.bits() / 8;
    let mut rows = Array::zeroed(array.ty.clone())?;
    for (mut index, element) in rows.bytes.chunks_exact_mut(size).enumerate() {
        let mut source = 0;
        for extent in array.ty.shape.iter().rev() {
            source = source * extent + index % extent;
            index /= extent;
        }
        element.copy_from_slice(&array.bytes[source * size..][..size]);
    }
    Ok(rows)
}

/// The bytes that go before those of an array of type `ty`.
pub(crate) fn header(ty: &ArrayType) -> Result<Vec<u8>> {
    let kind = match ty.element.kind() {
        ElementKind::Signed => ElementKind::Signless,
        kind => kind,
    };
    let is_same = |other: ElementType| other.kind() == kind && other.matches(ty.element);
    let code = match (TYPES.iter().find(|entry| is_same(entry.2)), ty.element_size()) {
        (Some(&(code, ..)), _) => code.to_owned(),
        (None, Some(size)) if matches!(kind, ElementKind::Float | ElementKind::Opaque) => {
            format!("V{size}")
        }
        _ => bail!("NumPy has no type for {}; write a raw file, such as @out.bin", ty.element),
    };
    let order = if ty.element.bits() == 8 { '|' } else { '<' };
    let sizes: Vec<_> = ty.shape.iter().map(usize::to_string).collect();
    let shape = sizes.join(", ") + if sizes.len() == 1 { "," } else { "" };
    let fields =
        format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape}), }}");

    let before = MAGIC.len() + 4;
    let size = (before + fields.len() + 1).next_multiple_of(ALIGNMENT) - before;
    let fields = format!("{fields:0$}\n", size - 1);
    Ok([MAGIC, &[1, 0], &u16::try_from(size)?.to_le_bytes(), fields.as_bytes()].concat())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::array::text::tests::array;

    /// What NumPy wrote; see `tests/fixtures/arrays.py`.
    const SUPPORTED: &[u8] = include_bytes!("../../tests/fixtures/supported.npy");
    const UNSUPPORTED: &[u8] = include_bytes!("../../tests/fixtures/unsupported.npy");

    #[test]
    fn numpys_files_give_the_values_that_were_saved() {
        let mut file = SUPPORTED;
        for text in [
            "2x3xf32=0 1 2 3 4 5",
            "2x3x2xi16=0 1 2 3 4 5 6 7 8 9 10 11",
            "2x2xf64=1.5 -2 3 4",
            "1xcf64=(1,-2)",
            "3xi1=1 0 1",
            "2xf16=0.5 -65504",
            "i64=-7",
            "0x3xf32=",
            "2xui8=1 255",
            "2xui32=1 4000000000",
        ] {
            assert_eq!(take(&mut file).unwrap(), array(text).unwrap());
        }
        assert!(file.is_empty());
    }

    #[test]
    fn headers_from_other_writers_are_read_as_numpy_reads_them() {
        for header in [
            "{'descr': '<f4', 'fortran_order': False, 'shape': (1L, 2L), }",
            "{u'descr': u'<f4', u'fortran_order': False, u'shape': (1, 2)}",
            r#"{"shape":(1,2,),"fortran_order":False,"descr":"f4"}"#,
            "{'descr': '=f', 'fortran_order': True, 'shape': ( 1 , 2 )}\r\n",
            "{\n  'descr': 'float32',\n  'shape': (1, 2),\n  'fortran_order': False\n}",
        ] {
            let size = (header.len() as u16).to_le_bytes();
            let data = [1.5f32, -2.0].map(f32::to_le_bytes).concat();
            let file = [MAGIC, &[1, 0], &size, header.as_bytes(), &data].concat();
            assert_eq!(take(&mut &file[..]).unwrap(), array("1x2xf32=1.5 -2").unwrap(), "{header}");
        }
    }

    #[test]
    fn other_types_are_refused_by_name() {
        let starts = (0..UNSUPPORTED.len()).filter(|&at| UNSUPPORTED[at..].starts_with(MAGIC));
        let errors: Vec<_> = starts.map(|at| take(&mut &UNSUPPORTED[at..]).unwrap_err()).collect();
        let names = ["'<U2'", "'<M8[s]'", "[('shape', '<f4'), ('n', '<i4')]", "'|S2'"];
        assert_eq!(errors.len(), names.len());
        for (error, name) in errors.iter().zip(names) {
            assert!(error.to_string().contains(&format!("{name} is not supported")), "{error}");
        }
    }

    #[test]
    fn we_write_the_header_that_numpy_does() {
        assert_eq!(header(&"2x3xf32".parse().unwrap()).unwrap(), SUPPORTED[..128]);
        assert!(header(&"2xi4".parse().unwrap()).is_err());
        for text in ["i1=1", "1xsi8=-1", "2xui16=1 2", "0xf64="] {
            let array = array(text).unwrap();
            let read = take(&mut &[header(&array.ty).unwrap(), array.bytes.clone()].concat()[..]);
            let Array { ty, bytes } = read.unwrap();
            assert_eq!(
                (ty.to_string(), bytes),
                (array.ty.to_string().replace("si", "i"), array.bytes)
            );
        }
    }

    #[test]
    fn truncated_and_mutated_files_never_give_a_wrong_size() {
        let file = &SUPPORTED[..128 + 24];
        for at in 0..file.len() {
            assert!(take(&mut &file[..at]).is_err(), "{at} bytes");
            for byte in *b"\x00\xff9()[',:" {
                let mutated = [&file[..at], &[byte], &file[at + 1..]].concat();
                if let Ok(array) = take(&mut &mutated[..]) {
                    assert_eq!(array.bytes.len(), array.ty.byte_len().unwrap());
                }
            }
        }
    }
}
