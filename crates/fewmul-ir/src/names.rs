//! Makes names unique.

use std::collections::{HashMap, HashSet};

/// Gives out each name once, and puts a number after one that is asked for again.
#[derive(Debug)]
pub struct Names {
    separator: char,
    /// The names that are given out, each with the last number that was put after it.
    given: HashMap<String, usize>,
    reserved: HashSet<String>,
}

impl Names {
    /// `separator` goes before a number. The `reserved` names are given only to those who ask for
    /// them, so that a name of the user's, such as `a#2`, never goes to the second `a`.
    pub fn new<'a>(separator: char, reserved: impl IntoIterator<Item = &'a str>) -> Self {
        let reserved = reserved.into_iter().filter(|name| name.contains(separator));
        Self { separator, given: HashMap::new(), reserved: reserved.map(str::to_owned).collect() }
    }

    /// Counts `names` as given out already.
    pub fn without<'a>(mut self, names: impl IntoIterator<Item = &'a str>) -> Self {
        self.given.extend(names.into_iter().map(|name| (name.to_owned(), 1)));
        self
    }

    /// `wanted` the first time, and after that `wanted` with a number from 2 up.
    pub fn claim(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while self.given.contains_key(&name) || name != wanted && self.reserved.contains(&name) {
            let last = self.given.entry(wanted.to_owned()).or_insert(1);
            *last += 1;
            name = format!("{wanted}{}{last}", self.separator);
        }
        self.given.insert(name.clone(), 1);
        name
    }
}
