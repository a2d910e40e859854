"""Five notebooks in the styles that people publish for Colab. None knows of this package.

Each has its cells, and a text that only a sound run prints.
"""

import subprocess

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from tests.support.wheels import build_wheel

CLONE = [
    "#@title Install\n%%capture\n!pip install -q --no-index -f {assets} greeter",
    "!git clone -q {assets}/nets.git\n%cd /content/nets",
    "import greeter, net\nopen('/content/nets/seen.txt', 'w').write(greeter.WORD + net.NAME)",
    "%cd ..\n!cat nets/seen.txt",
]
DRIVE = [
    "from google.colab import drive\ndrive.mount('/content/gdrive')",
    "import os\nROOT = '/content/gdrive/MyDrive/study'\nos.makedirs(ROOT, exist_ok=True)",
    "%%writefile /content/rows.csv\na,b\n1,2\n3,4",
    "import csv, shutil\nshutil.copy('rows.csv', ROOT)\n"
    "rows = csv.DictReader(open('/content/drive/My Drive/study/rows.csv'))\n"
    "print('total', sum(int(row['b']) for row in rows))",
]
FORMS = [
    '#@title Settings { display-mode: "form" }\n'
    'name = "resnet" #@param ["resnet", "vit"]\n'
    'lr = 0.1 #@param {type:"number"}\n'
    "#@markdown Tick this to go fast\n"
    'fast = False # @param {type:"boolean"}',
    "from google.colab import auth, userdata\nauth.authenticate_user()\n"
    "try:\n    userdata.get('WANDB_KEY')\nexcept userdata.SecretNotFoundError:\n    logs = 'off'",
    "#@title Run\n%%time\nprint(name, lr, fast, logs, len(userdata.get('MY_TOKEN')))",
]
TRAINER = [
    "import torch, transformers\ntransformers.set_seed(0)\n"
    "config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9)\n"
    "model = transformers.GPT2LMHeadModel(config)",
    "data = [dict(input_ids=row, labels=row) for row in torch.randint(9, (8, 4))]\n"
    "args = transformers.TrainingArguments('/content/out', max_steps=3, report_to=[])\n"
    "trainer = transformers.Trainer(model, args, train_dataset=data)\ntrainer.train()",
    "trainer.save_model('best')\n!ls /content/best /content/out",
]
PLOTS = [
    "%matplotlib inline\nimport matplotlib.pyplot as plt\n"
    "plt.plot([1, 4, 9])\nplt.savefig('curve.png')\nplt.show()",
    "from google.colab import files\n"
    "for word in ('one', 'two'):\n"
    "    open('note.txt', 'w').write(word)\n    files.download('note.txt')\n"
    "files.download('/content/curve.png')\nprint('downloaded', 3)",
]
NOTEBOOKS = {
    "clone": (CLONE, "hello tiny"),
    "drive": (DRIVE, "total 6"),
    "forms": (FORMS, "resnet 0.1 False off 12"),
    "trainer": (TRAINER, "model.safetensors"),
    "plots": (PLOTS, "downloaded 3"),
}


def write_assets(folder):
    """What the first notebook would take from the network."""
    (folder / "nets.git").mkdir(parents=True)
    build_wheel(folder, "greeter", source="WORD = 'hello '\n")
    (folder / "nets.git" / "net.py").write_text("NAME = 'tiny'\n")
    git = "git -c user.name=test -c user.email=test@example.com"
    commands = f"{git} init -q && {git} add . && {git} commit -qm net"
    subprocess.run(commands, shell=True, cwd=folder / "nets.git", check=True)


def write(path, cells, tags=None):
    code = [
        new_code_cell(cell, metadata={"tags": (tags or {}).get(n, [])})
        for n, cell in enumerate(cells)
    ]
    path.parent.mkdir(exist_ok=True, parents=True)
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        new_notebook(cells=[new_markdown_cell("# A study"), *code], metadata=kernel), path
    )
    return path


def outputs_of(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def text_of(path):
    return "".join(
        o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs_of(path)
    )
