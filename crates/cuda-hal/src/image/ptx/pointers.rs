//! Finds the parameters and globals that a module's code may store through.
//!
//! Every register and symbol is a node, and each instruction lets its sources flow into its result.
//! The order of instructions is ignored, so one pass builds the graph. Whatever flows into the address
//! of a store is *written*. Whatever flows into memory, or to a function with no body, *escapes*.
//! A mistake can thus only add a write, which costs some overlap and nothing else.

use std::collections::HashMap;

use hal_core::ParamUse;
use hal_core::backend::Access;

use super::statements::{Name, Statement, statements};
use crate::image::symbols::Symbols;

type Text<'a> = &'a [u8];
type Node = u32;

const WRITTEN: u8 = 1;
const ESCAPES: u8 = 2;

#[derive(Default)]
pub(super) struct Pointers<'a> {
    /// For each node, what is known of it and the head of its list of `edges`.
    nodes: Vec<(u8, Option<u32>)>,
    /// A node that flows into the list's owner, and the list's next edge.
    edges: Vec<(Node, Option<u32>)>,
    /// Whether each global variable can be written.
    globals: HashMap<Text<'a>, bool>,
    functions: HashMap<Text<'a>, Function>,
    /// A function or a global, a symbol that it names, and the node of that name.
    references: Vec<(Text<'a>, Text<'a>, Node)>,
    /// The names of the function that is being read.
    locals: HashMap<Text<'a>, Node>,
}

/// A device function. Its result and its parameters are nodes that all of its calls share.
struct Function {
    result: Node,
    params: Vec<Node>,
    has_body: bool,
}

/// The nodes of one parameter of a kernel: that of its name, and one for each offset that is loaded.
pub(super) struct KernelParam {
    whole: Node,
    loaded: HashMap<u32, Node>,
}

impl<'a> Pointers<'a> {
    /// Notes a global variable, and the names in its initializer.
    pub(super) fn add_global(
        &mut self,
        name: Text<'a>,
        is_writable: bool,
        initializer: &[Text<'a>],
    ) {
        for &other in initializer {
            if self.is_symbol(other) {
                let node = self.node(ESCAPES);
                self.references.push((name, other, node));
            }
        }
        self.globals.insert(name, is_writable);
    }

    /// Notes a device function's declaration or definition.
    pub(super) fn add_function(
        &mut self,
        name: Text<'a>,
        results: &[Text<'a>],
        params: &[Text<'a>],
        body: Option<Text<'a>>,
    ) {
        let mut function = self.functions.remove(name).unwrap_or_else(|| Function {
            result: self.node(0),
            params: params.iter().map(|_| self.node(0)).collect(),
            has_body: false,
        });
        function.has_body |= body.is_some();
        self.locals = params.iter().copied().zip(function.params.iter().copied()).collect();
        self.locals.extend(results.iter().map(|&name| (name, function.result)));
        self.functions.insert(name, function);
        statements(body.unwrap_or_default()).for_each(|it| self.add_statement(name, &it));
    }

    /// Notes a kernel, and returns its parameters for [`use_of`](Self::use_of).
    pub(super) fn add_kernel(
        &mut self,
        name: Text<'a>,
        params: &[Text<'a>],
        body: Text<'a>,
    ) -> Vec<KernelParam> {
        let new = |_| KernelParam { whole: self.node(0), loaded: HashMap::new() };
        let mut nodes: Vec<_> = params.iter().map(new).collect();
        let positions: HashMap<_, _> = params.iter().copied().zip(0..).collect();
        self.locals = params.iter().zip(&nodes).map(|(&name, it)| (name, it.whole)).collect();
        for statement in statements(body) {
            let address = statement.names.last().filter(|it| it.bracket == Some(b'['));
            match address.and_then(|it| Some((*positions.get(it.text)?, it.offset))) {
                Some((position, offset)) if statement.opcode == b"ld" => {
                    // Pointers have eight bytes, and a vector holds one after another.
                    let results = statement.names.iter().filter(|it| it.operand == 0);
                    for (result, step) in results.zip((0..).step_by(8)) {
                        let param: &mut KernelParam = &mut nodes[position];
                        let loaded = param.loaded.entry(offset.saturating_add(step));
                        let source = *loaded.or_insert_with(|| self.node(0));
                        let result = self.local(name, result);
                        self.flow(source, result);
                    }
                }
                _ => self.add_statement(name, &statement),
            }
        }
        nodes
    }

    fn add_statement(&mut self, owner: Text<'a>, statement: &Statement<'a>) {
        match statement.opcode {
            // Each call declares its arguments anew, under the same names.
            b".param" => statement.names.iter().for_each(|it| _ = self.locals.remove(it.text)),
            b"call" => self.add_call(owner, statement),
            [b'.', ..] | b"setp" | b"bra" => {}
            _ => self.add_instruction(owner, statement),
        }
    }

    fn add_instruction(&mut self, owner: Text<'a>, statement: &Statement<'a>) {
        let address = statement.names.iter().find(|it| it.bracket == Some(b'['));
        let address = address.map(|it| it.operand).filter(|_| !statement.has(".param"));
        let is_store = address.is_some() && !only_loads(statement);
        let is_on_chip =
            (statement.has(".shared") || statement.has(".local")) && !statement.has(".global");
        // One node between the sources and the results keeps the edges as few as the names.
        let value = self.node(0);
        for name in &statement.names {
            let node = self.local(owner, name);
            match address {
                None if name.operand == 0 => self.flow(value, node),
                None => self.flow(node, value),
                Some(address) if is_store && name.operand == address => {
                    if name.bracket == Some(b'[') && !is_on_chip {
                        self.nodes[node as usize].0 |= WRITTEN;
                    }
                }
                Some(address)
                    if is_store && name.operand > address && name.bracket != Some(b'[') =>
                {
                    self.nodes[node as usize].0 |= ESCAPES;
                }
                Some(_) => {}
            }
        }
    }

    /// Reads `call (results), function, (arguments)`, where the function may be a register.
    fn add_call(&mut self, owner: Text<'a>, call: &Statement<'a>) {
        let Some(place) = call.names.iter().position(|it| it.bracket.is_none()) else { return };
        let nodes: Vec<_> = call.names.iter().map(|name| self.local(owner, name)).collect();
        let callee = self.functions.get(call.names[place].text);
        let (result, params) =
            callee.map(|it| (it.result, &it.params[..it.params.len().min(nodes.len())])).unzip();
        let params = params.unwrap_or_default().to_vec();
        result.inspect(|&result| nodes[..place].iter().for_each(|&node| self.flow(result, node)));
        for (index, &argument) in nodes[place + 1..].iter().enumerate() {
            match params.get(index) {
                Some(&param) => self.flow(argument, param),
                None => self.nodes[argument as usize].0 |= ESCAPES,
            }
        }
    }

    /// Spreads what is known backwards along the edges. Call it once, after the whole module.
    pub(super) fn solve(&mut self) {
        for function in self.functions.values().filter(|function| !function.has_body) {
            function.params.iter().for_each(|&param| self.nodes[param as usize].0 |= ESCAPES);
        }
        let mut pending: Vec<_> =
            (0..self.nodes.len()).filter(|&it| self.nodes[it].0 != 0).collect();
        while let Some(node) = pending.pop() {
            let (facts, mut next) = self.nodes[node];
            while let Some(edge) = next {
                let source;
                (source, next) = self.edges[edge as usize];
                let known = &mut self.nodes[source as usize].0;
                if facts & !*known != 0 {
                    *known |= facts;
                    pending.push(source as usize);
                }
            }
        }
    }

    /// Fills in what the code does with a kernel's parameter.
    pub(super) fn use_of(&self, param: &KernelParam, usage: &mut ParamUse) {
        // Its address is taken for a tensor map, or to index a struct by offsets that are not known.
        for (offset, node) in param.loaded.iter().map(|it| (*it.0, *it.1)).chain([(0, param.whole)])
        {
            let facts = self.nodes[node as usize].0;
            usage.stores_through.extend((facts & WRITTEN != 0).then_some(offset));
            usage.escapes |= facts & ESCAPES != 0;
        }
        usage.stores_through.sort_unstable();
        usage.stores_through.dedup();
    }

    /// Which functions and globals name which.
    pub(super) fn symbols(&self) -> Symbols {
        let mut symbols = Symbols::default();
        for &(owner, symbol, node) in &self.references {
            let access =
                self.globals.get(symbol).map(|&is_writable| match self.nodes[node as usize].0 {
                    facts if is_writable && facts & WRITTEN != 0 => Access::Write,
                    facts if is_writable && facts != 0 => Access::MayWrite,
                    _ => Access::Read,
                });
            symbols.add(owner, symbol, access);
        }
        symbols
    }

    fn is_symbol(&self, name: Text<'_>) -> bool {
        name[0] != b'%' && (self.globals.contains_key(name) || self.functions.contains_key(name))
    }

    /// The node of `name` in the function `owner`, which is being read.
    fn local(&mut self, owner: Text<'a>, name: &Name<'a>) -> Node {
        let new = self.nodes.len() as Node;
        let node = *self.locals.entry(name.text).or_insert(new);
        if node == new {
            self.node(0);
            if self.is_symbol(name.text) {
                self.references.push((owner, name.text, node));
            }
        }
        node
    }

    fn node(&mut self, facts: u8) -> Node {
        self.nodes.push((facts, None));
        self.nodes.len() as Node - 1
    }

    fn flow(&mut self, source: Node, target: Node) {
        let next = self.nodes[target as usize].1.replace(self.edges.len() as u32);
        self.edges.push((source, next));
    }
}

/// Whether an instruction with an address leaves that memory as it is. Any that is unknown stores.
fn only_loads(statement: &Statement<'_>) -> bool {
    const LOADS: [&str; 12] = [
        "applypriority",
        "createpolicy",
        "fence",
        "ld",
        "ldmatrix",
        "ldu",
        "prefetch",
        "prefetchu",
        "suld",
        "tex",
        "tld4",
        "txq",
    ];
    LOADS.iter().any(|opcode| opcode.as_bytes() == statement.opcode)
        || [".load", ".ld_reduce", ".prefetch"].iter().any(|modifier| statement.has(modifier))
}

#[cfg(test)]
mod tests {
    use hal_core::backend::Access::{self, MayWrite, Read, Write};

    use crate::image::Image;

    /// For each parameter of `k(a, b)`: `w` if it is stored through, `e` if it escapes, else `r`.
    fn uses(module: &str, body: &str) -> String {
        let image = parse(module, body);
        let uses = image.kernels().next().unwrap().param_uses.iter();
        uses.map(|it| {
            if it.is_read_only() {
                'r'
            } else if it.escapes {
                'e'
            } else {
                'w'
            }
        })
        .collect()
    }

    fn globals(module: &str, body: &str) -> Vec<(String, Access)> {
        let globals = parse(module, body).modules[0].symbols.globals_of(b"k");
        globals.into_iter().map(|it| (it.name, it.access)).collect()
    }

    fn parse(module: &str, body: &str) -> Image {
        let text = format!(
            ".version 8.0 .target sm_90 {module}
             .entry k(.param .u64 a, .param .u64 b) {{ ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; {body} }}"
        );
        Image::parse(text.as_bytes()).unwrap()
    }

    #[test]
    fn a_store_is_traced_back_to_its_parameter() {
        for body in [
            "ld.global.u32 %v, [%a]; st.global.u32 [%b+4], %v;",
            "cvta.to.global.u64 %c, %b; L: @!%p st.u32 [%d], 1; mad.wide.u32 %d, %i, 4, %c; bra L;",
            "ld.u64 %i, [%a]; add.u64 %c, %b, %i; atom.global.add.u32 %v, [%c], 1;",
            ".loc 1 2 3, function_name $f+4, inlined_at 1 2 3\n red.global.add.u32 [%b], 1;",
            "mov.b64 {%lo, %hi}, %b; mov.b64 %c, {%lo, %hi}; st.global.L2::128B.v2.u32 [%c], {%x, %y};",
            "cp.async.bulk.global.shared::cta.bulk_group [%b], [%s], 16; cp.async.ca.shared.global [%s], [%a], 4;",
            "wmma.load.a.sync.f16 {%x}, [%a], 16; wmma.store.d.sync.f32 [%b], {%x}, 16;",
            "setp.eq.u64 %p, %a, 0; selp.b64 %c, %b, 0, %p; instruction_to_come [%c];",
        ] {
            assert_eq!(uses("", body), "rw", "{body}");
        }
    }

    #[test]
    fn a_pointer_is_followed_through_calls_but_not_through_memory() {
        let functions = ".func load(.param .u64 p) { ld.param.u64 %p, [p]; ld.u32 %v, [%p]; }
            .func (.param .u64 r) same(.param .u64 p); .extern .func outside(.param .u64 p);
            .func (.param .u64 r) same(.param .u64 p) { ld.param.u64 %p, [p]; st.param.u64 [r], %p; }";
        let call = |name: &str, register: &str| {
            format!(
                "{{ .param .u64 x; st.param.u64 [x+0], {register}; .param .u64 y;
                    call.uni (y), {name}, (x); ld.param.u64 %{name}, [y]; }}"
            )
        };
        let both = call("load", "%a") + &call("same", "%b");
        assert_eq!(uses(functions, &both), "rr");
        assert_eq!(uses(functions, &(both + "st.u32 [%same], 1;")), "rw");
        assert_eq!(uses(functions, &call("outside", "%a")), "er");
        assert_eq!(uses("", "st.local.u64 [%sp], %b;"), "re");
    }

    #[test]
    fn each_pointer_of_a_struct_is_told_apart() {
        let text = ".version 8.0 .target sm_90 .entry k(.param .align 16 .b8 s[32]) {
            ld.param.v2.u64 {%a, %b}, [s+16]; ld.param.u64 %c, [s]; ld.u32 %v, [%a]; st.u32 [%b], %v; }";
        let image = Image::parse(text.as_bytes()).unwrap();
        assert_eq!(image.kernels().next().unwrap().param_uses[0].stores_through, [24]);
    }

    #[test]
    fn a_kernel_has_the_globals_that_it_or_its_callees_name() {
        let module = ".global .u32 count; .global .u32 table[2] = {1, 2}; .const .u32 scale;
            .global .u32 hidden; .global .u64 finder = generic(hidden); .global .u32 unused;
            .global .b8 $str[2] = {104, 0}; .func bump() { atom.global.add.u32 %v, [count], 1; }";
        let body =
            "call bump; mov.u64 %t, table; ld.global.u32 %v, [%t+4]; ld.const.u32 %s, [scale];
            ld.global.u64 %h, [finder]; mov.u64 %m, $str; st.local.u64 [%sp], %m;";
        let expected = [
            ("count", Write),
            ("finder", Read),
            ("hidden", MayWrite),
            ("scale", Read),
            ("table", Read),
        ];
        assert_eq!(globals(module, body), expected.map(|(name, access)| (name.to_owned(), access)));
    }
}
