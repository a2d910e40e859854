"""Where things are on a runtime's disk. The client uses the same names, below `content`."""

from pathlib import Path

HOME = "colab-persist"
STATUS = f"{HOME}/status.json"
RUNNING_CELLS = f"{HOME}/running-cells"
BLOBS = f"{HOME}/blobs"
DOWNLOADS = "outputs/downloads"  # In a project's folder: what each cell or job hands its client.
LOGS = LOG, CRASH_LOG = f"{HOME}/runtime.log", f"{HOME}/supervisor.log"


class Layout:
    def __init__(self, content: Path) -> None:
        self.content = content
        self.home = content / HOME
        self.status = content / STATUS
        self.blobs = content / BLOBS
        self.log = content / LOG
        self.crash_log = content / CRASH_LOG  # The supervisor's stderr.
        self.drive = content / "drive"
        self.setup = self.home / "setup.json"
        self.address = self.home / "supervisor.json"
        self.drive_access = self.home / "drive-access.json"
        self.shard_server = self.home / "shard-server.json"
        self.journals = self.home / "journals"
        self.jobs = self.home / "jobs"
        self.libraries = self.home / "libraries"
        self.bucket_client = self.home / "bucket-client"
        self.image_packages = self.home / "image-packages.json"  # Written before any install.
        self.tenant_file = self.home / "content-tenant"

    def create(self) -> None:
        self.home.mkdir(mode=0o700, exist_ok=True)
        for folder in (self.blobs, self.journals, self.jobs):
            folder.mkdir(exist_ok=True)

    def workspace(self, project: str) -> Path:
        return self.content / "workspaces" / project

    @property
    def tenant(self) -> str | None:
        """The one project whose files lie in `content` itself."""
        return self.tenant_file.read_text() if self.tenant_file.exists() else None

    def folder(self, project: str) -> Path:
        """Where a project's cells, jobs and transfers find its files."""
        return self.content if self.tenant == project else self.workspace(project)

    def project(self, project: str) -> Path:
        """Our own files about a project, which no cell sees."""
        return self.home / "projects" / project

    def generation(self, project: str) -> Path:
        """Holds a token that changes with each restore and restart. The supervisor writes it."""
        return self.project(project) / "generation"

    def kernel_record(self, project: str) -> Path:
        """Names the kernel that has the project's variables. The supervisor writes it."""
        return self.project(project) / "kernel"

    def state(self, project: str) -> Path:
        """What is checkpointed beside the workspace: variables, packages and job records."""
        return self.project(project) / "state"

    def variables(self, project: str) -> Path:
        return self.state(project) / "variables"

    def loops(self, project: str) -> Path:
        """Where `resumable` keeps its state."""
        return self.state(project) / "loops"

    def variable_in_hand(self, project: str) -> Path:
        """Names the variable that the kernel is saving or loading, and outlives a crash."""
        return self.project(project) / "variable-in-hand"


def archive() -> Path:
    """The zip file that this module was imported from. It lies in `content`."""
    return Path(__file__).parents[2]


def current() -> Layout:
    return Layout(archive().parent)
