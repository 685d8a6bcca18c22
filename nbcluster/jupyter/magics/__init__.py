"""`%%remote` and `%cluster`."""

from functools import partial
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from nbcluster.api import notebook_cells
from nbcluster.cells.inputs import quoted
from nbcluster.jupyter import frontend
from nbcluster.jupyter.magics import commands, completion, options
from nbcluster.jupyter.notebook import Notebook


@magics_class
class ClusterMagics(Magics):
    notebook: Notebook

    @no_var_expand
    @cell_magic
    def remote(self, line: str, cell: str) -> Any:
        """Run this cell in the cluster, as if it had run in the notebook.

            %%remote --gpus 1
            model = train(X, y)

        The variables that it reads travel there, its output streams here, and what it assigns or changes
        comes back. A value that is large or on a GPU stays in the cluster until a local cell reads it.

        What it needs:
          --cpus 4                reserve and pin that many cores (without it: one CPU, not pinned)
          --gpus 1                whole GPUs, or a fraction of one
          --gpu-ids 0,1           exactly these GPUs
          --gpu-memory 8GB        a share of a GPU that has this much free
          --memory 4GB            reserved, and enforced
          --resource licence=1    an amount of something that nodes declared
          --node NAME             only on this node
          --label zone=a          only on nodes with this label
          --group VARIABLE        inside a placement group; --bundle 0 picks the bundle
          --env KEY=VALUE         set before the worker starts
          --time-limit 10m        stop it after this long
          --retries 2             run it again if its worker or node is lost
          --priority 5            higher goes first
          --name fit              its name in every view

        Files and packages:
          --files data/*.csv      on a node that cannot see this folder, send exactly these
          --no-files              send none
          --packages xgboost==3.0 more packages, for this cell alone

        Variables:
          --in a,b                also send these, for eval
          --out x,y               fetch these at once, and leave other results in the cluster
          --no-out                discard all results

        How it runs:
          -w, --workspace NAME    in a process that keeps its resources, variables and state
          --detached              with --workspace: outlive this kernel, in a pool or a standing cluster
          -b, --background        return at once; cells that read its results wait for them
          --each node|gpu         once on every matching node or GPU
          --ranks 8               that many copies together, as under torchrun; also --ranks-per-node 4
          --profile               then show where its time went, a flame graph, and its peak memory

        {expression} and $name in a value are filled in from the notebook.
        """
        namespace = self.notebook.variables.namespace
        try:
            asked = options.parse(line, namespace)
            if unknown := [name for name in asked.also_in if name not in namespace]:
                raise ValueError(f"--in names {quoted(unknown)}, which the notebook does not have.")
            run = self.notebook.prepare(asked, line, cell)
        except (ValueError, TypeError) as error:
            raise UsageError(str(error)) from None
        return self.notebook.run(run)

    @no_var_expand
    @line_magic
    def cluster(self, line: str) -> Any:
        """Look at the cluster, and control it. Alone, it shows the live panel.

        %cluster start [--cpus 4] [--simulate-gpus 2] ...   start a private cluster; the flags are nbc.init's
        %cluster connect CLUSTER                            use a standing one, by name or cluster file
        %cluster stop [--discard]                           fetch what lives only there, then stop or leave it
        %cluster status                                     what it has, and what is free

        %cluster nodes | workers | tasks | actors | groups | workspaces
        %cluster why [WHAT]                                 what a variable, name, id or In[7] waits for
        %cluster stack [WHAT]                               where that work, or all that runs, is right now
        %cluster timeline FILE                              write recent work as a trace that Perfetto opens
        %cluster logs [NODE] [--lines 40]
        %cluster output [CELL]                              a background cell's output, again
        %cluster wait [CELL...]                             for background cells; raises their first error
        %cluster cancel [WHAT]                              that work, or all of this notebook's

        %cluster fetch [NAME-OR-PATH...]                    bring variables or files, whatever their size
        %cluster keep NAME                                  make a workspace of the worker that keeps NAME
        %cluster close WORKSPACE [--discard]                fetch what lives only there, then end it
        %cluster attach WORKSPACE                           take a detached workspace's variables and files

        %cluster add ssh|slurm|kubernetes|ray ...           get machines; the flags are nbc.add_nodes's
        %cluster remove POOL-OR-NODE [--force]              give them back
        """
        try:
            return commands.run(self.notebook, line)
        except (ValueError, TypeError) as error:
            raise UsageError(str(error)) from None


def _unfinished_cells(notebook: Notebook) -> list[notebook_cells.NotebookCell]:
    return [
        notebook_cells.NotebookCell(
            run.name,
            run.label,
            run.age,
            str(run.need or run.line.text),
            is_queued=run.cell.in_background and not run.tasks.refs,
            is_stopping=run.tasks.by_user,
            cancel=run.cancel,
        )
        for run in notebook.unfinished
    ]


def register(shell: Any) -> None:
    attached = frontend.attach(shell)
    if attached is None:
        raise UsageError(
            "The magics work in the notebook, not inside remote work. Use the functions of nbcluster."
        )
    if "ClusterMagics" not in shell.magics_manager.registry:
        magics = ClusterMagics(shell)
        magics.notebook = Notebook(attached)
        shell.register_magics(magics)
        completion.install(magics.notebook)
        notebook_cells.unfinished = partial(_unfinished_cells, magics.notebook)
