//! Finds Verilator, and the tools that it builds with.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    path::{self, Path, PathBuf},
    process::Command,
};

use fewmul_compiler::DeviceError;

use crate::device::Outcome;

const VARIABLE: &str = "FEWMUL_VERILATOR";
const LEAST_VERSION: u32 = 5;

pub struct Verilator {
    program: PathBuf,
    /// The `PATH` for it and its tools, if that is not ours.
    search_path: Option<OsString>,
    /// Such as `Verilator 5.020`.
    pub version: String,
}

/// What the installed Verilator calls itself, or what it lacks to build a core.
pub fn verilator_version() -> Outcome<String> {
    let verilator = Verilator::find()?;
    verilator.check_tools().map(|()| verilator.version)
}

fn unavailable(problem: String) -> DeviceError {
    DeviceError::Unavailable(format!(
        "fpga-rtl needs Verilator {LEAST_VERSION}, make and a C++ compiler, but {problem}; \
         install them, or set {VARIABLE} to Verilator's path"
    ))
}

impl Verilator {
    pub fn find() -> Outcome<Self> {
        let named = env::var_os(VARIABLE).filter(|name| !name.is_empty());
        Self::named(named.unwrap_or_else(|| "verilator".into()).into())
    }

    fn named(program: PathBuf) -> Outcome<Self> {
        let mut own = Self { program, search_path: None, version: String::new() };
        if own.program.parent().is_some_and(|folder| folder != Path::new("")) {
            // A build runs in another folder.
            own.program = path::absolute(&own.program).unwrap_or(own.program);
            // One from a conda environment calls the compiler beside it, whether that is activated or not.
            let (beside, others) = (own.program.parent(), env::var_os("PATH").unwrap_or_default());
            let folders = beside.map(Path::to_owned).into_iter().chain(env::split_paths(&others));
            own.search_path = env::join_paths(folders).ok();
        }
        let text = own.ask(&own.program, &["--version"])?;
        let (name, number) = text.split_once(' ').unwrap_or_default();
        let number = number.split_whitespace().next().unwrap_or_default();
        let major = number.split('.').next().and_then(|major| major.parse::<u32>().ok());
        if name != "Verilator" || major.is_none_or(|major| major < LEAST_VERSION) {
            let line = text.lines().next().unwrap_or_default();
            return Err(unavailable(format!("'{}' is '{line}'", own.program.display())));
        }
        Ok(Self { version: format!("{name} {number}"), ..own })
    }

    pub fn command(&self) -> Command {
        self.tool(&self.program)
    }

    fn tool(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.envs(self.search_path.iter().map(|folders| ("PATH", folders)));
        command
    }

    /// What a program prints.
    fn ask(&self, program: impl AsRef<OsStr>, arguments: &[&str]) -> Outcome<String> {
        let output = self.tool(&program).args(arguments).output().ok();
        match output.filter(|output| output.status.success()) {
            Some(output) => Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned()),
            None => Err(unavailable(format!("'{}' does not run", program.as_ref().display()))),
        }
    }

    /// Fails unless its make and its compiler run. A core that is cached needs neither.
    pub fn check_tools(&self) -> Outcome<()> {
        let setting = |name| self.ask(&self.program, &["--getenv", name]);
        // The compiler is chosen when Verilator is installed, and only its makefile names it.
        let makefile = Path::new(&setting("VERILATOR_ROOT")?).join("include/verilated.mk");
        let (makefile, make) = (fs::read_to_string(makefile).unwrap_or_default(), setting("MAKE")?);
        let compiler = makefile.lines().find_map(|line| line.strip_prefix("CXX = "));
        let programs = [Some(&*make), compiler].map(|command| command?.split_whitespace().next());
        programs.into_iter().flatten().try_for_each(|own| self.ask(own, &["--version"]).map(drop))
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn it_has_to_be_recent_and_have_its_tools() {
        let folder = tempfile::tempdir().unwrap();
        let (root, program) = (folder.path().display(), folder.path().join("verilator"));
        fs::create_dir(folder.path().join("include")).unwrap();
        let outcome = |version: &str, make: &str, compiler: &str| {
            let script = format!(
                "#!/bin/sh\ncase $2 in MAKE) echo {make};; VERILATOR_ROOT) echo '{root}';; *) echo '{version}';; esac\n"
            );
            // Another test's child could inherit a file that we had open, which would then not run.
            let write = ["-c", r#"printf %s "$0" >"$1" && chmod +x "$1""#, &script];
            assert!(Command::new("sh").args(write).arg(&program).status().unwrap().success());
            let makefile = folder.path().join("include/verilated.mk");
            fs::write(makefile, format!("CXX = {compiler}\n")).unwrap();
            let found = Verilator::named(program.clone());
            let version = found.and_then(|own| own.check_tools().map(|()| own.version));
            version.map_err(|error| error.to_string())
        };
        for version in ["Verilator 5.020", "Verilator 40.1"] {
            let found = outcome(&format!("{version} 2024-01-01"), "true", "true -O1");
            assert_eq!(found.unwrap(), version);
        }
        let bad = ["Verilator 3.926 2018-08-22", "Verilator 4.228", "Verilator", "Other 5.0", ""];
        for version in bad {
            let problem = outcome(version, "true", "true").unwrap_err();
            assert!(problem.contains(&format!("is '{version}'")), "{problem}");
        }
        for (make, compiler) in [("false", "true"), ("true", "false")] {
            let problem = outcome("Verilator 5.020", make, compiler).unwrap_err();
            assert!(problem.contains("'false' does not run"), "{problem}");
        }
    }
}
