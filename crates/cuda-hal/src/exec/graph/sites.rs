//! One numbering of all of a list's commands, with those of a body after the command that has it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;

use hal_core::backend::{Command, CommandList, Region, Work};

use super::cache::{self, Cost, Keys};
use super::child::Contents;

#[derive(Default)]
pub(super) struct Sites {
    all: Vec<Site>,
    /// For each entry of the table, the sites that move with it.
    users: Vec<Vec<u32>>,
    /// The entries of slots and variables.
    changing: Vec<usize>,
    /// Those of them that native operations use.
    captured: Vec<usize>,
    natives: usize,
    has_variable_grids: bool,
}

/// Where one command is.
struct Site {
    /// `None` in the outermost list.
    within: Option<Body>,
    index: u32,
    /// What a native operation enqueued, if that kept it from being a child.
    demands: OnceLock<Contents>,
}

#[derive(Clone, Copy)]
struct Body {
    owner: u32,
    /// Which of the owner's bodies.
    place: u8,
}

impl Sites {
    pub(super) fn of(commands: &CommandList) -> Self {
        let mut sites = Self::default();
        sites.add(commands, None);
        for entries in [&mut sites.changing, &mut sites.captured] {
            entries.sort_unstable();
            entries.dedup();
        }
        sites
    }

    fn add(&mut self, list: &CommandList, within: Option<Body>) {
        for index in 0..list.len() {
            let site = self.all.len() as u32;
            self.all.push(Site { within, index: index as u32, demands: OnceLock::new() });
            for entry in list.regions(index).iter().map(|region| region.entry()) {
                self.users.resize_with(self.users.len().max(entry + 1), Vec::new);
                self.users[entry].push(site);
            }
            // A variable is a region of no bytes.
            let changing = list
                .regions(index)
                .iter()
                .filter(|it| it.is_bound() || it.is_empty())
                .map(Region::entry);
            self.changing.extend(changing.clone());
            match list.command(index) {
                Command::Dispatch(dispatch) => {
                    self.has_variable_grids |= dispatch.has_variable_grid()
                }
                Command::Native(_) => {
                    self.natives += 1;
                    self.captured.extend(changing);
                }
                _ => {}
            }
            for (body, place) in list.bodies(index).iter().zip(0..) {
                self.add(body, Some(Body { owner: site, place }));
            }
        }
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn build_cost(&self) -> Cost {
        self.len() * cache::BUILD + self.natives * cache::CAPTURE
    }

    pub(super) fn keys(&self, work: &Work<'_>) -> Keys {
        let mut hasher = DefaultHasher::new();
        (work.serial, self.has_variable_grids.then_some(work.grids)).hash(&mut hasher);
        let [shape, exact] = [&self.captured, &self.changing].map(|entries| {
            entries.iter().for_each(|&entry| hasher.write_u64(work.table[entry]));
            hasher.finish()
        });
        Keys { exact, shape }
    }

    /// Whether two tables have the same slots and variables.
    pub(super) fn is_same(&self, first: &[u64], second: &[u64]) -> bool {
        self.changing.iter().all(|&entry| first[entry] == second[entry])
    }

    pub(super) fn users(&self, entry: usize) -> &[u32] {
        self.users.get(entry).map_or(&[], Vec::as_slice)
    }

    pub(super) fn demands(&self, site: usize) -> &OnceLock<Contents> {
        &self.all[site].demands
    }

    /// The command at `site` of `commands`, which are those that were numbered.
    pub(super) fn command<'a>(&self, commands: &'a CommandList, site: usize) -> Command<'a> {
        let (list, index) = self.locate(commands, site);
        list.command(index)
    }

    fn locate<'a>(&self, commands: &'a CommandList, site: usize) -> (&'a CommandList, usize) {
        let Site { within, index, .. } = self.all[site];
        let list = within.map_or(commands, |Body { owner, place }| {
            let (outer, owner) = self.locate(commands, owner as usize);
            &outer.bodies(owner)[usize::from(place)]
        });
        (list, index as usize)
    }
}
