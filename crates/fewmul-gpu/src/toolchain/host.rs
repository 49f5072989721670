//! The host's C++ compiler, which builds kernels for the emulator.

use std::{env, ffi::OsString, fs, io, process::Command};

use fewmul_compiler::DeviceError;

use super::Toolchain;
use crate::{Outcome, Target};

const OPTIONS: &str = "-std=c++17 -DEMULATED -Og -ffp-contract=off -fPIC -shared -pipe -fno-exceptions -nodefaultlibs";

/// The program in `CXX`, or else `c++`.
pub struct Host {
    program: OsString,
    version: String,
}

impl Host {
    /// Fails unless it can build a library.
    pub fn find() -> Outcome<Self> {
        Self::named(env::var_os("CXX").filter(|name| !name.is_empty()).unwrap_or("c++".into()))
    }

    fn named(program: OsString) -> Outcome<Self> {
        let host = Self { program, version: String::new() };
        // A driver whose compiler or linker is missing still tells its version.
        let version = output_of(Command::new(&host.program).arg("--version"))
            .and_then(|version| host.build("int trial() { return 0; }\n").map(|_| version))
            .map_err(|cause| {
                DeviceError::Unavailable(format!(
                    "the emulator cannot compile with '{}': {cause}; install g++ or clang++, or name one in CXX",
                    host.program.display()
                ))
            })?;
        Ok(Self { version, ..host })
    }

    fn build(&self, source: &str) -> io::Result<Vec<u8>> {
        let folder = tempfile::tempdir()?;
        let [input, library] = ["kernel.cpp", "kernel.so"].map(|name| folder.path().join(name));
        fs::write(&input, source)?;
        let mut command = Command::new(&self.program);
        command.args(OPTIONS.split(' ')).arg(&input).args(["-lm", "-lc", "-o"]).arg(&library);
        output_of(&mut command)?;
        fs::read(library).map_err(|_| io::Error::other("it has made no library"))
    }
}

/// What a command prints if it succeeds. Otherwise the error has its complaint.
fn output_of(command: &mut Command) -> io::Result<String> {
    let output = command.output()?;
    match String::from_utf8_lossy(&output.stderr).trim() {
        _ if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        "" => Err(io::Error::other(output.status.to_string())),
        complaint => Err(io::Error::other(complaint)),
    }
}

impl Toolchain for Host {
    fn identity(&self) -> String {
        format!("{} {} {OPTIONS:?}", env::consts::ARCH, self.version)
    }

    fn platform(&self) -> &'static [&'static str] {
        &[include_str!("../../kernels/platform/emulator.h")]
    }

    fn compile(&self, source: &str, _: &Target) -> Outcome<Vec<u8>> {
        let program = self.program.display();
        self.build(&format!("{source}\nENTRY\n")).map_err(|cause| {
            DeviceError::Failed(format!("{program} could not compile a kernel: {cause}"))
        })
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_builds_nothing_is_no_compiler() {
        for (program, cause) in
            [("no-such-compiler", "os error"), ("false", "exit status: 1"), ("true", "no library")]
        {
            let Err(DeviceError::Unavailable(message)) = Host::named(program.into()) else {
                panic!("{program} has passed")
            };
            assert!(message.contains(cause) && message.contains("install g++"), "{message}");
        }
    }
}
