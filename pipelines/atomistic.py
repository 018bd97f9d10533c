"""DeePMD systems, with atoms sorted and selected by type, into a small pair model.

    python pipelines/atomistic.py [SYSTEMS]

The model learns forces, and the dipoles of the atoms of type 0 where a system has them. DALI moves
each frame's centre to the origin.
"""

import torch
from nvidia.dali import fn

import framefeed as ff
from framefeed.cli.examples import main
from framefeed.cli.samples import write_molecules
from framefeed.dali import Pipeline

SELECTED = 0
CUTOFF, BASIS = 3.0, 24


def centred(nodes):
    return {"coord": nodes["coord"] - fn.reductions.mean(nodes["coord"], axes=[0], keep_dims=True)}


def open_systems(path):
    dipoles = ff.Label("atom_dipole", 3, atomic=True, type_sel=[SELECTED])
    return ff.open_deepmd(path, fields=["force", dipoles], sort_atoms=True, dtype=torch.float32)


def pipeline(systems, device="auto", backend="dali"):
    return Pipeline(ff.Loader(systems, 16, shuffle=True, device=device, backend=backend), centred)


def separations(batch):
    """The vector between each two atoms of a frame, to the nearest image where it is periodic."""
    vectors = batch["coord"][:, :, None] - batch["coord"][:, None]
    if "box" in batch:
        cell = batch["box"].view(-1, 1, 3, 3)  # Zero, and so is its pseudo-inverse, without `pbc`.
        vectors = vectors - (vectors @ torch.linalg.pinv(cell)).round() @ cell
    return vectors


class PairModel(torch.nn.Module):
    """Each neighbour adds to an atom's force and dipole, along the line between the two."""

    def __init__(self, types):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.zeros(types, types, 2, BASIS))
        self.register_buffer("centres", torch.linspace(0.5, CUTOFF, BASIS))

    def forward(self, batch):
        vectors, types = separations(batch), batch["atype"]
        distances, real = vectors.norm(dim=-1), types >= 0
        near = (distances > 0) & (distances < CUTOFF) & real[:, None] & real[:, :, None]
        frame, atom, other = near.nonzero().T
        distance = distances[near][:, None]
        basis = torch.exp(-(((distance - self.centres) / 0.1) ** 2))
        strengths = self.weights[types[frame, atom], types[frame, other]] @ basis[:, :, None]
        pulls = strengths * (vectors[near] / distance)[:, None]
        sums = pulls.new_zeros(types.numel(), 2, 3).index_add(
            0, frame * types.shape[1] + atom, pulls
        )
        return sums.view(*types.shape, 2, 3).unbind(2)


def loss_of(model, batch):
    """Squared errors. A label's flag is zero in the frames that lack it."""
    forces, dipoles = model(batch)
    loss = ((forces - batch["force"]).square().mean((1, 2)) * batch["find_force"]).mean()
    if batch["atom_dipole"].numel() and batch["find_atom_dipole"].any():
        selected = dipoles[batch["atype"] == SELECTED].view_as(batch["atom_dipole"])
        errors = (selected - batch["atom_dipole"]).square().mean((1, 2))
        loss = loss + (errors * batch["find_atom_dipole"]).mean()
    return loss


def train(path, device="auto", epochs=4, backend="dali"):
    """Yield each epoch's mean loss."""
    systems = open_systems(path)
    names = systems.type_map
    types = (
        len(names)
        if names
        else 1 + max(int(systems[p.start]["atype"].max()) for p in systems.parts)
    )
    model = PairModel(types)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with pipeline(systems, device, backend) as batches:
        for _ in range(epochs):
            total = 0.0
            for batch in batches:
                loss = loss_of(model.to(batch["coord"].device), batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.detach()
            yield float(total) / len(batches)


if __name__ == "__main__":
    main(__doc__, train, lambda folder: write_molecules(folder, 200))
