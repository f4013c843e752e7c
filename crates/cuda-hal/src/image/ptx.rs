//! Reads the header and the kernel signatures of PTX. The rest is left to the driver's compiler.

use std::collections::HashSet;

use hal_core::{Result, ensure, error};

use super::module::{Contents, Entry, Needs, SharedMemoryUse, is_device_runtime};
use super::tokens::{Tokens, is_word};

/// The names of the `.extern .shared` arrays, which all stand for dynamic shared memory.
type Dynamic<'a> = HashSet<&'a [u8]>;

pub(super) fn read(bytes: &[u8]) -> Result<Contents> {
    let text = text(bytes);
    if let Some(offset) = text.iter().position(|&byte| byte == 0) {
        return Err(error!(InvalidArgument, "the text has a NUL at offset {offset}"));
    }

    let mut tokens = Tokens::new(text);
    let mut contents = Contents::default();
    let mut dynamic = Dynamic::new();
    while let Some(token) = tokens.next() {
        match token {
            b".version" => contents.ptx_version = Some(tokens.parse("a version", version)?),
            b".target" => contents.architectures.push(tokens.parse("a target", architecture)?),
            b".address_size" => {
                let bits = tokens.parse("a number", integer)?;
                ensure!(bits == 64, Incompatible, "it is for {bits}-bit addresses, not 64");
            }
            b".extern" if tokens.eat(b".shared") => dynamic.extend(declared_name(&mut tokens)),
            b".extern" if tokens.eat(b".func") => {
                if tokens.eat(b"(") {
                    tokens.find(|token| token == b")"); // The result comes before the name.
                }
                contents.calls_device_runtime |= tokens.next().is_some_and(is_device_runtime);
            }
            b".entry" => contents.entries.extend(entry(&mut tokens, &dynamic)?),
            b"{" => block(&mut tokens, &dynamic, &mut Needs::default())?,
            _ => {}
        }
    }
    ensure!(!contents.architectures.is_empty(), InvalidArgument, "it has no `.target`");
    Ok(contents)
}

pub(super) fn is_ptx(bytes: &[u8]) -> bool {
    Tokens::new(text(bytes)).eat(b".version")
}

/// Drops the byte order mark that editors add, and the NULs that compilers do.
pub(super) fn text(bytes: &[u8]) -> &[u8] {
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    &text[..text.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}

/// CUDA 12 refuses any byte outside ASCII, even in a comment or the name of a source file, which are
/// the only places where one can stand.
pub(super) fn for_driver(bytes: &[u8]) -> Vec<u8> {
    text(bytes).iter().map(|&byte| if byte.is_ascii() { byte } else { b'?' }).collect()
}

/// Reads what follows `.entry`. A declaration with no body gives `None`.
fn entry(tokens: &mut Tokens<'_>, dynamic: &Dynamic<'_>) -> Result<Option<Entry>> {
    let symbol = tokens.parse("a kernel name", identifier)?;
    let mut param_sizes = Vec::new();
    if tokens.eat(b"(") && !tokens.eat(b")") {
        param_sizes.push(param_size(tokens)?);
        while tokens.eat(b",") {
            param_sizes.push(param_size(tokens)?);
        }
        tokens.expect(")")?;
    }

    let param_sizes = param_sizes.into_iter().collect();
    let mut entry = Entry { symbol, param_sizes, ..Entry::default() };
    loop {
        match tokens.next() {
            Some(b".reqntid") => entry.required_threads = Some(dimensions(tokens)?),
            Some(b".maxntid") => entry.max_threads = Some(dimensions(tokens)?),
            Some(b".reqnctapercluster") => entry.cluster = Some(dimensions(tokens)?),
            Some(b".blocksareclusters") => entry.needs.grid_in_clusters = true,
            Some(b".pragma") => _ = tokens.find(|token| token == b";"),
            Some(b";") => return Ok(None),
            Some(b"{") => return block(tokens, dynamic, &mut entry.needs).map(|()| Some(entry)),
            Some(_) => {}
            None => return Err(tokens.unexpected("a kernel's body", None)),
        }
    }
}

/// Reads `.param .align 8 .b8 name[24]` or the like. An opaque type, as of a texture, has no size.
fn param_size(tokens: &mut Tokens<'_>) -> Result<Option<u32>> {
    tokens.expect(".param")?;
    let mut element = None;
    let mut count = 1u32;
    while let Some(directive) = tokens.next_if(|token| token.starts_with(b".")) {
        match directive {
            b".align" => _ = tokens.parse("an alignment", integer)?,
            b".b8" | b".u8" | b".s8" => element = Some(1),
            b".b16" | b".u16" | b".s16" | b".f16" => element = Some(2),
            b".b32" | b".u32" | b".s32" | b".f32" | b".f16x2" => element = Some(4),
            b".b64" | b".u64" | b".s64" | b".f64" => element = Some(8),
            b".b128" => element = Some(16),
            b".v2" => count = 2,
            b".v4" => count = 4,
            _ => {}
        }
    }
    tokens.parse("a parameter name", identifier)?;
    while tokens.eat(b"[") {
        count = count.saturating_mul(tokens.parse("an array length", integer)?);
        tokens.expect("]")?;
    }
    Ok(element.map(|size| count.saturating_mul(size)))
}

/// Reads one to three numbers.
fn dimensions(tokens: &mut Tokens<'_>) -> Result<[u32; 3]> {
    let mut dimensions = [1; 3];
    for dimension in &mut dimensions {
        *dimension = tokens.parse("a number", integer)?;
        if !tokens.eat(b",") {
            break;
        }
    }
    Ok(dimensions)
}

/// Reads `.align 16 .b8 name`, and returns the name.
fn declared_name<'a>(tokens: &mut Tokens<'a>) -> Option<&'a [u8]> {
    tokens.find(|token| !matches!(token[0], b'.' | b'0'..=b'9'))
}

/// Reads to the brace that closes the one just read, and notes what the code needs of its launch.
fn block(tokens: &mut Tokens<'_>, dynamic: &Dynamic<'_>, needs: &mut Needs) -> Result<()> {
    let mut depth = 1usize;
    // Whether every thread comes this far, and whether only some run the present instruction.
    let mut is_reached = true;
    let mut is_predicated = false;
    while depth > 0 {
        let is_named = needs.shared_memory != SharedMemoryUse::None;
        match tokens.next().ok_or_else(|| tokens.unexpected("`}`", None))? {
            b"{" => depth += 1,
            b"}" => depth -= 1,
            b"@" => is_predicated = true,
            b";" => is_predicated = false,
            b"bra" | b"brx" | b"call" | b"ret" | b"exit" | b"trap" => is_reached = false,
            b"st" if is_reached && !is_predicated && is_named && tokens.eat(b".shared") => {
                needs.shared_memory = SharedMemoryUse::Always;
            }
            // Where a cooperative launch leaves the address of the grid's barrier.
            b"%envreg1" => needs.grid_barrier = true,
            b"mma" | b"wmma" | b"wgmma" | b"tcgen05" => needs.tensor_cores = true,
            name if !is_named && dynamic.contains(name) => {
                needs.shared_memory = SharedMemoryUse::Possible;
            }
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn version(token: &str) -> Option<(u32, u32)> {
    let (major, minor) = token.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

fn architecture(token: &str) -> Option<String> {
    let number = token.strip_prefix("sm_").or(token.strip_prefix("compute_"))?;
    Some(format!("compute_{number}"))
}

fn identifier(token: &str) -> Option<String> {
    token.bytes().all(is_word).then(|| token.to_owned())
}

/// PTX writes integers as C does.
fn integer(token: &str) -> Option<u32> {
    let token = token.strip_suffix('U').unwrap_or(token);
    let (digits, radix) = match token.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&token[2..], 16),
        [b'0', b'b' | b'B', ..] => (&token[2..], 2),
        [b'0', ..] => (token, 8),
        _ => (token, 10),
    };
    u32::from_str_radix(digits, radix).ok()
}
