//! Reads PTX: its header, its kernels' signatures, and what their code does with memory. Checking the
//! code is left to the driver's compiler.

mod pointers;
mod statements;
mod tokens;

use std::collections::{HashMap, HashSet};

use hal_core::{ParamUse, Result, ScalarKind, SourceLocation, ensure, error};

use self::pointers::{KernelParam, Pointers};
pub(super) use self::statements::statements;
pub(super) use self::tokens::Tokens;
use self::tokens::is_word;
use super::module::{Contents, Entry, Needs, SharedMemoryUse, is_device_runtime};

/// The names of the `.extern .shared` arrays, which all stand for dynamic shared memory.
type Dynamic<'a> = HashSet<&'a [u8]>;

/// Each kernel has a copy of its source file's path.
const MAX_PATH: usize = 1024;

pub(super) fn read(bytes: &[u8]) -> Result<Contents> {
    let text = text(bytes);
    if let Some(offset) = text.iter().position(|&byte| byte == 0) {
        return Err(error!(InvalidArgument, "the text has a NUL at offset {offset}"));
    }

    let mut tokens = Tokens::new(text);
    let mut contents = Contents::default();
    let mut dynamic = Dynamic::new();
    let mut pointers = Pointers::default();
    let (mut params, mut lines, mut files) = (Vec::new(), Vec::new(), HashMap::new());
    while let Some(token) = tokens.next() {
        match token {
            b".version" => contents.ptx_version = Some(tokens.parse("a version", version)?),
            b".target" => contents.architectures.push(tokens.parse("a target", architecture)?),
            b".address_size" => {
                let bits = tokens.parse("a number", integer)?;
                ensure!(bits == 64, Incompatible, "it is for {bits}-bit addresses, not 64");
            }
            b".extern" if tokens.eat(b".shared") => dynamic.extend(declared_name(&mut tokens)),
            b".global" | b".const" => global(token == b".global", &mut tokens, &mut pointers),
            b".func" => contents.calls_device_runtime |= function(&mut tokens, &mut pointers)?,
            b".file" => files.extend(file(&mut tokens)),
            b".entry" => {
                let start = tokens.offset();
                if let Some((entry, nodes)) = entry(&mut tokens, &dynamic, &mut pointers)? {
                    contents.entries.push(entry);
                    params.push(nodes);
                    lines.push(first_line(tokens.text_since(start)));
                }
            }
            b"{" => _ = block(&mut tokens, &dynamic, &mut Needs::default())?,
            _ => {}
        }
    }
    ensure!(!contents.architectures.is_empty(), InvalidArgument, "it has no `.target`");
    for (entry, line) in contents.entries.iter_mut().zip(lines) {
        entry.location = line.and_then(|(file, line)| {
            Some(SourceLocation { file: files.get(&file)?.clone(), line })
        });
    }
    pointers.solve();
    for (entry, nodes) in contents.entries.iter_mut().zip(params) {
        nodes.iter().zip(&mut entry.param_uses).for_each(|(it, usage)| pointers.use_of(it, usage));
    }
    contents.symbols = pointers.symbols();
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

/// Reads the number and the path that follow `.file`.
fn file(tokens: &mut Tokens<'_>) -> Option<(u32, String)> {
    let number = tokens.parse("a number", integer).ok()?;
    let path = tokens.next_if(|token| token.starts_with(b"\""))?;
    let path = String::from_utf8_lossy(&path[..path.len().min(MAX_PATH)]);
    Some((number, path.trim_matches('"').into()))
}

/// The file's number and the line of the first `.loc` in `code`.
fn first_line(code: &[u8]) -> Option<(u32, u32)> {
    let mut tokens = Tokens::new(code);
    tokens.find(|&token| token == b".loc")?;
    tokens.parse("a number", integer).ok().zip(tokens.parse("a number", integer).ok())
}

/// Reads what follows `.global` or `.const`, which may declare several variables.
fn global<'a>(is_writable: bool, tokens: &mut Tokens<'a>, pointers: &mut Pointers<'a>) {
    let (mut names, mut depth) = (Vec::<&[u8]>::new(), 0usize);
    for token in tokens {
        match token {
            b"{" | b"(" => depth += 1,
            b"}" | b")" => depth = depth.saturating_sub(1),
            b"," | b";" if depth == 0 => {
                if let Some((name, initializer)) = names.split_first() {
                    pointers.add_global(name, is_writable, initializer);
                }
                names.clear();
                if token == b";" {
                    return;
                }
            }
            _ if is_name(token) && (depth == 0 || !names.is_empty()) => names.push(token),
            _ => {}
        }
    }
}

/// Reads what follows `.func`, and returns whether it declares a function of the device runtime.
fn function<'a>(tokens: &mut Tokens<'a>, pointers: &mut Pointers<'a>) -> Result<bool> {
    let (mut results, mut name, mut params) = (Vec::new(), None, Vec::new());
    let mut is_in_list = false;
    let body = loop {
        match tokens.next().ok_or_else(|| tokens.unexpected("a function's body", None))? {
            b";" => break None,
            b"{" => break Some(block(tokens, &Dynamic::new(), &mut Needs::default())?),
            b".pragma" => _ = tokens.find(|token| token == b";"),
            bracket @ (b"(" | b")") => is_in_list = bracket == b"(",
            token if !is_name(token) => {}
            token if !is_in_list => _ = name.get_or_insert(token),
            token if name.is_none() => results.push(token),
            token => params.push(token),
        }
    };
    name.inspect(|name| pointers.add_function(name, &results, &params, body));
    Ok(body.is_none() && name.is_some_and(is_device_runtime))
}

fn is_name(token: &[u8]) -> bool {
    is_word(token[0]) && !token[0].is_ascii_digit()
}

/// Reads what follows `.entry`. A declaration with no body gives `None`.
fn entry<'a>(
    tokens: &mut Tokens<'a>,
    dynamic: &Dynamic<'_>,
    pointers: &mut Pointers<'a>,
) -> Result<Option<(Entry, Vec<KernelParam>)>> {
    let name = identifier(tokens, "a kernel name")?;
    let mut params = Vec::new();
    if tokens.eat(b"(") && !tokens.eat(b")") {
        params.push(param(tokens)?);
        while tokens.eat(b",") {
            params.push(param(tokens)?);
        }
        tokens.expect(")")?;
    }
    let mut entry = Entry {
        symbol: String::from_utf8_lossy(name).into(),
        param_sizes: params.iter().map(|param| param.size).collect(),
        param_uses: vec![ParamUse::default(); params.len()],
        ..Entry::default()
    };
    entry.param_uses.iter_mut().zip(&params).for_each(|(usage, param)| usage.kind = param.kind);
    loop {
        match tokens.next() {
            Some(b".reqntid") => entry.required_threads = Some(dimensions(tokens)?),
            Some(b".maxntid") => entry.max_threads = Some(dimensions(tokens)?),
            Some(b".reqnctapercluster") => entry.cluster = Some(dimensions(tokens)?),
            Some(b".blocksareclusters") => entry.needs.grid_in_clusters = true,
            Some(b".pragma") => _ = tokens.find(|token| token == b";"),
            Some(b";") => return Ok(None),
            Some(b"{") => {
                let body = block(tokens, dynamic, &mut entry.needs)?;
                let names: Vec<_> = params.iter().map(|param| param.name).collect();
                return Ok(Some((entry, pointers.add_kernel(name, &names, body))));
            }
            Some(_) => {}
            None => return Err(tokens.unexpected("a kernel's body", None)),
        }
    }
}

/// A kernel's parameter.
struct Param<'a> {
    name: &'a [u8],
    /// An opaque type, as of a texture, has none.
    size: Option<u32>,
    kind: Option<ScalarKind>,
}

/// Reads `.param .align 8 .b8 name[24]` or the like.
fn param<'a>(tokens: &mut Tokens<'a>) -> Result<Param<'a>> {
    tokens.expect(".param")?;
    let (mut element, mut kind, mut count) = (None, None, 1u32);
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
        match directive {
            b".f32" | b".f64" => kind = Some(ScalarKind::Float),
            [b'.', b'u' | b's', b'0'..=b'9', ..] => kind = Some(ScalarKind::Integer),
            _ => {}
        }
    }
    let name = identifier(tokens, "a parameter name")?;
    while tokens.eat(b"[") {
        count = count.saturating_mul(tokens.parse("an array length", integer)?);
        tokens.expect("]")?;
    }
    let size = element.map(|size| count.saturating_mul(size));
    Ok(Param { name, size, kind: kind.filter(|_| count == 1) })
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

/// Reads to the brace that closes the one just read, notes what the code needs of its launch, and
/// returns the code.
fn block<'a>(
    tokens: &mut Tokens<'a>,
    dynamic: &Dynamic<'_>,
    needs: &mut Needs,
) -> Result<&'a [u8]> {
    let start = tokens.offset();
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
    Ok(tokens.text_since(start))
}

pub(super) fn version(token: &str) -> Option<(u32, u32)> {
    let (major, minor) = token.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

fn architecture(token: &str) -> Option<String> {
    let number = token.strip_prefix("sm_").or(token.strip_prefix("compute_"))?;
    Some(format!("compute_{number}"))
}

fn identifier<'a>(tokens: &mut Tokens<'a>, what: &str) -> Result<&'a [u8]> {
    let token = tokens.next();
    token.filter(|it| it.iter().copied().all(is_word)).ok_or_else(|| tokens.unexpected(what, token))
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
